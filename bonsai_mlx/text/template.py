"""Turns messages into a prompt, with the model's own chat template."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from bonsai_mlx.base.checks import check_depth, check_text
from bonsai_mlx.base.errors import BonsaiError, ContextLengthError, InputError
from bonsai_mlx.text import sandbox
from bonsai_mlx.text.messages import Message, with_one_system_message
from bonsai_mlx.text.parser import THINK
from bonsai_mlx.text.syntax import syntax_of
from bonsai_mlx.text.thinking import EFFORTS, nearest_effort
from bonsai_mlx.text.tokenizer import Codec

# Far beyond any context, and far within the sandbox's limits, which are for a template's faults.
MAX_MESSAGES, MAX_CHARACTERS = 10_000, 8_000_000


class ChatTemplate:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.source = codec.vocabulary.chat_template
        self.tool_syntax = syntax_of(self.source)

    @cached_property
    def can_think(self) -> bool:
        """By a switch, or always. Bonsai's template closes the block, and SmolLM2's has none."""
        if "enable_thinking" in (self.source or ""):
            return True
        return self._greeting().rstrip().endswith(THINK)

    def effort(self, wanted: str) -> dict[str, str]:
        """The variable that asks for the nearest level that this template takes, if it has any."""
        return {"reasoning_effort": nearest_effort(wanted, self._efforts)} if self._efforts else {}

    @cached_property
    def _efforts(self) -> list[str]:
        if "reasoning_effort" not in (self.source or ""):
            return []
        return [e for e in EFFORTS[1:] if self._greeting(reasoning_effort=e, enable_thinking=True)]

    def _greeting(self, **own: object) -> str:
        """A trial of the template, which gives nothing if it fails."""
        with suppress(BonsaiError):
            return self.render([{"role": "user", "content": "Hi"}], own=own)
        return ""

    def continued(
        self, messages: Sequence[Message], tools: Sequence[Message], own: Mapping[str, Any]
    ) -> str:
        """Render up to the end of the last message's text, as transformers does."""
        last, tag = messages[-1], f"{secrets.token_hex(8)}END"
        if last["role"] != "assistant" or "tool_calls" in last:
            raise InputError("To be continued, the last message must be the assistant's text.")
        marked = [*messages[:-1], last | {"content": f"{last['content']}{tag} "}]
        before, found, after = self.render(marked, tools, own, new_turn=False).rpartition(tag)
        if not found:
            raise InputError("This model's chat template drops the message to be continued.")
        return before if after.startswith(" ") else before.rstrip()  # The template may trim.

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] = (),
        own: Mapping[str, Any] | None = None,
        *,
        new_turn: bool = True,
    ) -> str:
        """Return a prompt in which `Codec.encode` finds only the template's own markers.

        `own` holds the template's own variables, such as `enable_thinking`.
        """
        if self.source is None:
            raise InputError("This model has no chat template. Use --raw to continue plain text.")
        if "tools" not in self.source and (tools or any("tool_calls" in m for m in messages)):
            raise InputError("This model's chat template has no place for tools.")
        check_depth([*messages, *tools, own], "A message or tool")
        shown = [self._with_calls_shown(message) for message in messages]
        try:
            return self._rendered(shown, tools, own or {}, new_turn)
        except InputError:
            if (plainer := with_one_system_message(shown)) == shown:
                raise
        return self._rendered(plainer, tools, own or {}, new_turn)

    def _with_calls_shown(self, message: Message) -> Message:
        def shown(call: Message) -> Message:
            arguments = self.tool_syntax.for_template(call["function"]["arguments"])
            return call | {"function": call["function"] | {"arguments": arguments}}

        calls = message.get("tool_calls")
        return message | {"tool_calls": list(map(shown, calls))} if calls else message

    def _rendered(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message],
        own: Mapping[str, Any],
        new_turn: bool,
    ) -> str:
        vocabulary = self._codec.vocabulary
        variables = {
            **self._shielded(own),
            "messages": self._shielded(messages),
            "tools": self._shielded(tools) or None,
            "add_generation_prompt": new_turn,
            "bos_token": "" if vocabulary.bos_id is None else vocabulary.tokens[vocabulary.bos_id],
            "eos_token": "".join(vocabulary.tokens[index] for index in vocabulary.end_ids[:1]),
        }
        if len(messages) > MAX_MESSAGES or len(repr(variables)) > MAX_CHARACTERS:
            raise ContextLengthError(
                f"A prompt may have {MAX_MESSAGES:,} messages and {MAX_CHARACTERS:,} characters."
            )
        return sandbox.render(self.source or "", variables)

    def _shielded(self, value: object) -> Any:
        match value:
            case str():
                return self._codec.shield(check_text(value, "A message or tool"))
            case Mapping():
                return {self._shielded(str(k)): self._shielded(v) for k, v in value.items()}
            case list() | tuple():
                return [self._shielded(item) for item in value]
            case int() | float() | None:
                return value
        raise InputError(f"A message or tool holds a {type(value).__name__}, which is not JSON.")
