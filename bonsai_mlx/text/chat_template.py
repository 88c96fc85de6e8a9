"""Turns messages into a prompt, with the model's own chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from bonsai_mlx.base.checks import check_depth, check_text
from bonsai_mlx.base.errors import BonsaiError, ContextLengthError, InputError
from bonsai_mlx.text import sandbox
from bonsai_mlx.text.messages import IMAGE, Message, broken_off
from bonsai_mlx.text.template_fallbacks import disguised, render_every_message, undisguised
from bonsai_mlx.text.thinking import EFFORTS, THINK, nearest_effort
from bonsai_mlx.text.tokenizer import Tokenizer
from bonsai_mlx.text.tools.syntax import syntax_of

# Far beyond any context, yet small enough that only a faulty template hits the sandbox's limits.
MAX_MESSAGES, MAX_CHARACTERS = 10_000, 8_000_000


class Continuation(NamedTuple):
    """A prompt that ends within the assistant's last message."""

    text: str
    in_reasoning: bool
    repeated: str  # The end of the message, which the prompt lacks and the reply may repeat.


class ChatTemplate:
    """A model's Jinja chat template, and what trial renderings show that it supports."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.source = tokenizer.vocabulary.chat_template
        self.tool_syntax = syntax_of(self.source)

    @cached_property
    def can_think(self) -> bool:
        """Whether the template has a switch for thinking, or always opens the reasoning."""
        if "enable_thinking" in (self.source or ""):
            return True
        return self._probe().rstrip().endswith(THINK)

    def effort(self, wanted: str) -> dict[str, str]:
        """The variable that asks for the nearest level that this template takes, if it has any."""
        return {"reasoning_effort": nearest_effort(wanted, self._efforts)} if self._efforts else {}

    @cached_property
    def _efforts(self) -> list[str]:
        if "reasoning_effort" not in (self.source or ""):
            return []
        return [e for e in EFFORTS[1:] if self._probe(reasoning_effort=e, enable_thinking=True)]

    def shows_image_as(self, marker: str) -> bool:
        """Whether the template writes this marker, once, for an image."""
        return marker in self._tokenizer.markers and self._probe(f"{IMAGE}Hi").count(marker) == 1

    def _probe(self, content: str = "Hi", **variables: object) -> str:
        """The prompt for a trial message, or an empty string if the template refuses it."""
        with suppress(BonsaiError):
            return self.render([{"role": "user", "content": content}], variables=variables)
        return ""

    def continued(
        self, messages: Sequence[Message], tools: Sequence[Message], variables: Mapping[str, Any]
    ) -> Continuation:
        """Render up to where the last message breaks off, in its text or else in its reasoning."""
        if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
            raise InputError("To be continued, the last message must be the assistant's text.")
        last, in_reasoning = broken_off(messages[-1])
        tag = f"{secrets.token_hex(8)}END"
        for key in ("reasoning_content", "content") if in_reasoning else ("content",):
            marked = [*messages[:-1], last | {key: f"{last[key]}{tag} "}]
            prompt = self.render(marked, tools, variables, new_turn=False)
            before, found, after = prompt.rpartition(tag)
            if found:
                # If the template trims messages, the model never saw one end in a space, which
                # belongs to the next token. So cut that space, for the model to write again.
                repeated = " " if before.endswith(" ") and not after.startswith(" ") else ""
                return Continuation(before.removesuffix(repeated), key != "content", repeated)
        raise InputError("This model's chat template drops the message to be continued.")

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        new_turn: bool = True,
    ) -> str:
        """Return a prompt whose only unshielded markers are the template's own.

        `variables` holds the template's own variables, such as `enable_thinking`. Each IMAGE in a
        message's content reaches the template as an image part.
        """
        if self.source is None:
            raise InputError("This model has no chat template. Use --raw to continue plain text.")
        if "tools" not in self.source and (tools or any("tool_calls" in m for m in messages)):
            raise InputError("This model's chat template has no place for tools.")
        check_depth([*messages, *tools, variables], "A message or tool")
        adapted = [self._with_template_arguments(message) for message in messages]
        write = partial(self._rendered, tools=tools, variables=variables or {}, new_turn=new_turn)
        return render_every_message(adapted, write)

    def _with_template_arguments(self, message: Message) -> Message:
        def converted(call: Message) -> Message:
            arguments = self.tool_syntax.for_template(call["function"]["arguments"])
            return call | {"function": call["function"] | {"arguments": arguments}}

        calls = message.get("tool_calls")
        return message | {"tool_calls": list(map(converted, calls))} if calls else message

    def _rendered(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message],
        variables: Mapping[str, Any],
        new_turn: bool,
    ) -> str:
        vocabulary = self._tokenizer.vocabulary
        context = {
            **self._shielded(variables),
            "messages": [self._for_template(message) for message in messages],
            "tools": self._shielded(tools) or None,
            "add_generation_prompt": new_turn,
            "bos_token": "" if vocabulary.bos_id is None else vocabulary.tokens[vocabulary.bos_id],
            "eos_token": vocabulary.tokens[vocabulary.end_ids[0]] if vocabulary.end_ids else "",
        }
        if len(messages) > MAX_MESSAGES or len(repr(context)) > MAX_CHARACTERS:
            raise ContextLengthError(
                f"A prompt may have {MAX_MESSAGES:,} messages and {MAX_CHARACTERS:,} characters."
            )
        return undisguised(sandbox.render(self.source or "", context))

    def _for_template(self, message: Message) -> Message:
        """The message with its text shielded, and with its content in parts if it has images."""
        content = IMAGE.join(self._shielded(message["content"].split(IMAGE)))
        message = disguised(self._shielded(message | {"content": ""}) | {"content": content})
        if IMAGE not in content:
            return message
        parts = [
            {"type": "image"} if piece == IMAGE else {"type": "text", "text": piece}
            for piece in re.findall(f"{IMAGE}|[^{IMAGE}]+", message["content"])
        ]
        return message | {"content": parts}

    def _shielded(self, value: object) -> Any:
        """A copy of a JSON value in which no string can be encoded as a marker."""
        match value:
            case str():
                return self._tokenizer.shield(check_text(value, "A message or tool"))
            case Mapping():
                return {self._shielded(str(k)): self._shielded(v) for k, v in value.items()}
            case list() | tuple():
                return [self._shielded(item) for item in value]
            case int() | float() | None:
                return value
        raise InputError(f"A message or tool holds a {type(value).__name__}, which is not JSON.")
