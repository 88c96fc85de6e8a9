"""From a prompt as the user gives it to token ids, and the parser that suits its reply."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bonsai_mlx.engine.options import Prompt
from bonsai_mlx.engine.sampling import check_switch
from bonsai_mlx.errors import InputError
from bonsai_mlx.text import messages
from bonsai_mlx.text.parser import THINK, THINK_END, ReplyParser
from bonsai_mlx.text.template import ChatTemplate
from bonsai_mlx.text.tokenizer import Codec, check_text

log = logging.getLogger(__name__)


class PromptBuilder:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.template = ChatTemplate(codec)

    def build(
        self, prompt: Prompt, options: Mapping[str, Any], stops: Sequence[str] = ()
    ) -> tuple[list[int], ReplyParser]:
        if not isinstance(prompt, Iterable) or isinstance(prompt, Mapping | bytes):
            raise InputError("A prompt must be text, a list of messages or a list of token ids.")
        items: Sequence[Any] = prompt if isinstance(prompt, str) else list(prompt)
        if not items:
            raise InputError("The prompt is empty.")
        raw = check_switch("raw", options.get("raw", False))
        if raw or not isinstance(items[0], str | Mapping):
            return self._plain(items, options), ReplyParser(stops, may_think=False)

        think = check_switch("think", options["think"]) if "think" in options else None
        if think and not self.template.can_think:
            log.warning("This model cannot think; it will answer directly.")
        conversation = [{"role": "user", "content": items}] if isinstance(items, str) else items
        if "system" in options:
            conversation = [{"role": "system", "content": options["system"]}, *conversation]
        text = self.template.render(messages.normalize(conversation), think=think)
        ending = text.rstrip()
        may_think = THINK in self._codec.markers and not ending.endswith(THINK_END)
        parser = ReplyParser(stops, may_think=may_think, thinking=ending.endswith(THINK))
        return self._encode(text), parser

    def _plain(self, prompt: Sequence[Any], options: Mapping[str, Any]) -> list[int]:
        for name in ("system", "think"):
            if options.get(name):
                raise InputError(
                    f"{name} needs the chat template, which a raw prompt goes without."
                )
        if not isinstance(prompt, str):
            return self._codec.check_ids(prompt)
        return self._encode(check_text(prompt, "The prompt"))

    def _encode(self, text: str) -> list[int]:
        ids, vocabulary = self._codec.encode(text), self._codec.vocabulary
        if vocabulary.add_bos and vocabulary.bos_id is not None and ids[:1] != [vocabulary.bos_id]:
            ids.insert(0, vocabulary.bos_id)
        if not ids:
            raise InputError("The prompt has no text that this model's tokenizer can encode.")
        return ids
