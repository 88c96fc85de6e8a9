"""llama-server's /completion and /infill, which editors use to complete code."""

import re
import time
from collections.abc import Iterator
from typing import Any

from bonsai_mlx.base.checks import check_number
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import Prompt
from bonsai_mlx.engine.reply import Piece, Reply
from bonsai_mlx.protocols import fields
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.request import TOO_LONG, ApiRequest, Json, event, withheld
from bonsai_mlx.protocols.timings import timings
from bonsai_mlx.text.fim import Infill, SourceFile

# Our samplers have a fixed order, and the prefix cache needs no advice.
_HINTS = ("samplers", "n_keep", "n_cache_reuse", "t_max_prompt_ms")


class Completion(ApiRequest):
    """A request to /completion: one raw prompt, as text or as token ids."""

    length_field = "n_predict"

    def read(self, body: Body) -> None:
        self.prompts = [self._read_prompt(body)]
        self.options = fields.read_sampling(body, "max_tokens", "n_predict") | {"raw": True}
        self.options |= body.options("stop") | fields.read_logit_bias(body, self.tokenizer)
        self.options |= fields.read_constraint(body, body.child("response_format"))
        self._withholding = self.options.get("max_tokens") == 0  # Editors so fill the cache.
        if self._withholding:
            self.options["max_tokens"] = 1
        self._limits = _LineLimits(body)
        self._with_ids = body.take("return_tokens", bool, False)
        self._wanted = body.take("response_fields", list, [])
        if not all(isinstance(path, str) for path in self._wanted):
            raise InputError("response_fields must be an array of strings.")
        fields.finish_openai(body, *_HINTS)
        self._streamed = ""

    def _read_prompt(self, body: Body) -> Prompt:
        prompt, *others = fields.one_or_many(body.raw("prompt"))
        if others:
            raise InputError("This route takes one prompt. Send several to /v1/completions.")
        return prompt  # type: ignore[no-any-return]

    def prepare(self, generations: list[Generation]) -> None:
        generations[0].is_long_enough = self._limits.are_reached

    def response(self, replies: list[Reply]) -> Json:
        reply = withheld(replies[0]) if self._withholding else replies[0]
        ids = reply.token_ids if self._with_ids else []
        return self._result(reply, self._limits.within(reply.text), ids)

    def piece_events(self, index: int, piece: Piece) -> Iterator[str]:
        if self._withholding or (piece.token_id is None and not piece.text):
            return
        sent, self._streamed = len(self._streamed), self._streamed + piece.text
        text = self._limits.within(self._streamed)[sent:]
        ids = [] if piece.token_id is None else [piece.token_id]
        yield event({"index": 0, "content": text, "tokens": ids, "stop": False})

    def end_events(self, replies: list[Reply]) -> Iterator[str]:
        yield event(self._result(withheld(replies[0]) if self._withholding else replies[0], "", []))

    def _result(self, reply: Reply, content: str, ids: list[int]) -> Json:
        ending = "eos" if reply.stop is None else "word"
        result = {
            "index": 0,
            "content": content,
            "tokens": ids,
            "stop": True,
            "model": self.model,
            "tokens_predicted": reply.generated_tokens,
            "tokens_evaluated": reply.prompt_tokens,
            "tokens_cached": reply.cached_tokens,
            "has_new_line": "\n" in reply.text,
            "truncated": False,
            "stop_type": "limit" if reply.finish_reason == "length" else ending,
            "stopping_word": reply.stop or "",
            "timings": timings(reply),
        }
        if not self._wanted:
            return result
        found = {path: _at(result, path) for path in self._wanted}
        return {path: value for path, value in found.items() if value is not None}

    @staticmethod
    def error_body(status: int, message: str, code: str | None = None) -> Json:
        kind = ApiRequest.error_body(status, message)["error"]["type"]
        kind = "exceed_context_size_error" if code == TOO_LONG else kind
        return {"error": {"code": status, "message": message, "type": kind}}


class InfillCompletion(Completion):
    """A request to /infill: the code around a cursor, and parts of other files."""

    def _read_prompt(self, body: Body) -> Prompt:
        extras = [Body(extra, "An input_extra") for extra in body.take("input_extra", list, [])]
        files = [SourceFile(e.take("filename", str, "other"), e.take("text", str)) for e in extras]
        # `prompt` is the cursor's own line, up to the cursor.
        prefix = body.take("input_prefix", str) + body.take("prompt", str, "")
        return Infill(prefix, body.take("input_suffix", str), files)


class _LineLimits:
    """Ends a completion at a line with less indentation than `n_indent`, or at the first line break
    after `t_max_predict_ms`.
    """

    def __init__(self, body: Body) -> None:
        indent = check_number("n_indent", body.raw("n_indent", 0), int, 0, 10_000)
        self._outdented = re.compile(rf"(?<=\n)[ \t]{{0,{indent - 1}}}\S" if indent else "(?!)")
        given = body.raw("t_max_predict_ms", 0)
        self._seconds = check_number("t_max_predict_ms", given, float, -1, 1e12) / 1e3
        self._started = 0.0  # At the first token.
        self._checked = 0  # Characters of the reply that `are_reached` has seen.
        self._end: int | None = None  # Where the reply is cut, once a limit is reached.

    def are_reached(self, text: str) -> bool:
        """Whether the reply so far should end. Call after each token."""
        self._started = self._started or time.monotonic()
        is_late = 0 < self._seconds < time.monotonic() - self._started
        if line := self._outdented.search(text, text.rfind("\n", 0, self._checked) + 1):
            self._end = line.start()
        elif is_late and "\n" in text[self._checked :]:
            self._end = text.rindex("\n") + 1
        self._checked = len(text)
        return self._end is not None

    def within(self, text: str) -> str:
        return text[: self._end]


def _at(value: Any, path: str) -> Any:
    """The value at a path such as "timings/prompt_n", or None."""
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
