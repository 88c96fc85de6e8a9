"""From a prompt as the user gives it to token ids, by way of the chat template."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from bonsai_mlx.base.checks import check_text
from bonsai_mlx.base.errors import ContextLengthError, InputError, blame
from bonsai_mlx.engine.option_declarations import OUTPUT_FORMS
from bonsai_mlx.engine.options import Options, Prompt
from bonsai_mlx.engine.sampling.constraint import Constraint
from bonsai_mlx.engine.sampling.guided_sampler import ReplySpec
from bonsai_mlx.engine.vision.placement import PromptImage
from bonsai_mlx.engine.vision.selection import ImageSelector, ShownImage
from bonsai_mlx.formats.images import ImageFile
from bonsai_mlx.text import fim, messages
from bonsai_mlx.text.chat_template import ChatTemplate
from bonsai_mlx.text.parser import ReplyParser
from bonsai_mlx.text.thinking import EFFORTS, THINK, THINK_END
from bonsai_mlx.text.tokenizer import Tokenizer, unshielded
from bonsai_mlx.text.tools.definitions import Tools, choose_tools

if TYPE_CHECKING:
    from bonsai_mlx.engine.sampling.grammars import Grammars

log = logging.getLogger(__name__)


class _Prepared(NamedTuple):
    """A prompt, and the state in which it leaves the reply's parser."""

    text: str | list[int]  # Text for `Tokenizer.encode_shielded`, or the ids that were given.
    may_think: bool = False  # Whether the reply's first token may open the reasoning.
    thinking: bool = False  # Whether the reply starts inside the reasoning.
    opens_reasoning: bool = False  # Whether the prompt ends with <think>.
    repeated: str = ""  # A continued message's last space, cut for the model to write again.
    images: Sequence[ShownImage] = ()  # In the order of their pad tokens.


class PromptBuilder:
    """Renders and tokenizes prompts for one model, and sets up each reply's parser and grammar."""

    def __init__(
        self, tokenizer: Tokenizer, context: int, read_image: Callable[[ImageFile], PromptImage]
    ) -> None:
        self._tokenizer, self._context, self._read_image = tokenizer, context, read_image
        self.template = ChatTemplate(tokenizer)
        self.images = ImageSelector(self.template, read_image)

    def build(
        self, prompt: Prompt, options: Options
    ) -> tuple[list[int], ReplySpec, list[PromptImage]]:
        """Return the prompt's token ids, how to constrain and parse its reply, and its images.

        The ids have one pad token for each image.
        """
        tools = _tools(options)
        prepared = self._prepared(prompt, options, tools, self._context)
        ids = self._encode(prepared.text) if isinstance(prepared.text, str) else prepared.text
        constraint = self._constraint(options, tools)
        parser = ReplyParser(
            self.template.tool_syntax,
            options.stop or (),
            {f["name"]: f.get("parameters") or {} for f in tools.callable},
            may_think=prepared.may_think,
            thinking=prepared.thinking,
            skipped="\n" if prepared.opens_reasoning or options.schema is not None else "",
            repeated=prepared.repeated,
            allows_call=constraint.allows_call if constraint else None,
        )
        spec = ReplySpec(parser, constraint, options, single_call=not tools.parallel)
        return ids, spec, [self._read_image(image.file) for image in prepared.images]

    def count(self, prompt: Prompt, options: Options) -> int:
        """Count the prompt's tokens, those of its images included, even beyond the context."""
        prepared = self._prepared(prompt, options, _tools(options))
        text = prepared.text
        if isinstance(text, str):
            text = self._tokenizer.with_bos(self._tokenizer.encode_shielded(text))
        return len(text) + sum(image.tokens - 1 for image in prepared.images)

    def render(self, prompt: Prompt, options: Options) -> str:
        """Return the prompt as the model sees it, even if it exceeds the context."""
        text = self._prepared(prompt, options, _tools(options)).text
        return unshielded(text) if isinstance(text, str) else self._tokenizer.decode(text)

    def _prepared(
        self, prompt: Prompt, options: Options, tools: Tools, context: float = math.inf
    ) -> _Prepared:
        if isinstance(prompt, fim.Infill):
            return _Prepared(fim.render(prompt, self._tokenizer))
        if not isinstance(prompt, Iterable) or isinstance(prompt, Mapping | bytes):
            raise InputError("A prompt must be text, a list of messages or a list of token ids.")
        items: Sequence[Any] = prompt if isinstance(prompt, str) else list(prompt)
        if not items and not (options.images and isinstance(items, str)):
            raise InputError("The prompt is empty.")
        are_ids = not isinstance(items, str) and not isinstance(items[0], str | Mapping)
        if options.raw or are_ids:
            return _Prepared(self._raw(items, options))

        if options.think and not self.template.can_think:
            log.warning("This model cannot think; it will answer directly.")
        conversation = [{"role": "user", "content": items}] if isinstance(items, str) else items
        if options.system is not None:
            conversation = [{"role": "system", "content": options.system}, *conversation]
        if options.images:
            parts = [{"type": "image", "image": file} for file in options.images]
            conversation = messages.with_images(conversation, parts)
        selection = self.images.select(messages.normalize(conversation), context)
        variables = self._template_variables(options)
        prepared = self._rendered(selection.messages(), options, tools, variables)
        images = selection.in_order(lambda m: self.template.render(m, tools.offered, variables))
        return prepared._replace(images=images)

    def _rendered(
        self,
        conversation: list[messages.Message],
        options: Options,
        tools: Tools,
        variables: Mapping[str, Any],
    ) -> _Prepared:
        given = conversation, tools.offered, variables
        if options.continue_final_message:
            text, thinking, repeated = self.template.continued(*given)
            if options.regex or options.grammar:  # They would have to allow the repeated space.
                text, repeated = text + repeated, ""
            return _Prepared(text, thinking=thinking, repeated=repeated)
        text = self.template.render(*given)
        ending = text[-100:].rstrip()
        may_think = THINK in self._tokenizer.markers and not ending.endswith(THINK_END)
        opens = ending.endswith(THINK)
        return _Prepared(text, may_think, thinking=opens, opens_reasoning=opens)

    def _template_variables(self, options: Options) -> dict[str, Any]:
        """Return the template's variables. `think` beats what an effort or a budget implies."""
        variables = dict(options.template_variables or {})
        if variables.get("reasoning_effort") in EFFORTS:
            options = replace(options, reasoning_effort=variables.pop("reasoning_effort"))
        think, effort = options.think, options.reasoning_effort
        if think is None and (effort or options.thinking_budget == 0):
            think = effort != "none" and options.thinking_budget != 0
        if think and effort and effort != "none":
            variables |= self.template.effort(effort)
        switches = {"enable_thinking": think, "preserve_thinking": options.preserve_thinking}
        return variables | {name: on for name, on in switches.items() if on is not None}

    def _raw(self, prompt: Sequence[Any], options: Options) -> str | list[int]:
        """Check a prompt that goes without the chat template."""
        for name in ("system", "think", "tools", "images", "continue_final_message"):
            if getattr(options, name):
                message = f"{name} needs the chat template, which a raw prompt goes without."
                raise InputError(message, options=[name, "raw"])
        if not isinstance(prompt, str):
            return self._tokenizer.check_ids(prompt)
        return check_text(prompt, "The prompt")

    def _encode(self, text: str) -> list[int]:
        if self._tokenizer.far_exceeds(text, self._context):
            raise ContextLengthError(
                f"The prompt has {len(text):,} characters, which are more tokens than the context "
                f"holds ({self._context:,}). Shorten the prompt.",
                options=["context"],
            )
        ids = self._tokenizer.with_bos(self._tokenizer.encode_shielded(text))
        if not ids:
            raise InputError("The prompt has no text that this model's tokenizer can encode.")
        return ids

    def _constraint(self, options: Options, tools: Tools) -> Constraint | None:
        is_json = options.schema is not None or tools.required
        strict = any(function.get("strict") for function in tools.callable)
        if not (is_json or strict or options.regex or options.grammar):
            return None
        if is_json and options.continue_final_message:
            raise InputError("continue_final_message cannot go with a schema or a required call.")
        if options.ignore_eos:
            message = "ignore_eos would break a schema, a regex, a grammar or a tool call."
            raise InputError(message, options=["ignore_eos", *OUTPUT_FORMS])
        with blame(*OUTPUT_FORMS):
            return self._grammars.constraint(options, tools)

    @cached_property
    def _grammars(self) -> "Grammars":
        from bonsai_mlx.engine.sampling.grammars import Grammars

        return Grammars(self._tokenizer, self.template.tool_syntax)


def _tools(options: Options) -> Tools:
    choice = "auto" if options.tool_choice is None else options.tool_choice
    return choose_tools(options.tools or [], choice, options.parallel_tool_calls is not False)
