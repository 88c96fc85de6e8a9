"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from typing import Any

from bonsai_mlx.base.checks import check_choice
from bonsai_mlx.engine.reply import Piece, Reply
from bonsai_mlx.protocols import fields
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.request import TOO_LONG, ApiRequest, Json, event, new_id, segments
from bonsai_mlx.text.messages import Message, arguments_text, flatten, normalize
from bonsai_mlx.text.tools.definitions import IN_HISTORY

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_HARMLESS = (
    "metadata", "service_tier", "cache_control", "context_management", "inference_geo", "speed",
    "diagnostics",
    "safeguards",  # Given no verdicts on its tool calls, Claude Code checks them itself.
)  # fmt: skip


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _system(content: Any) -> list[Message]:
    """Read the system prompt, without Claude Code's billing block.

    That block changes with each request, and would spoil the prefix cache.
    """
    texts = [flatten([block], "The system prompt") for block in _blocks(content)]
    text = "\n".join(t for t in texts if not t.startswith("x-anthropic-billing-header"))
    return [{"role": "system", "content": text}] if text else []


class _DeferrableTools:
    """A request's tools, including those that are deferred until a tool search finds them.

    A deferred tool is described in the search's result. Adding it to the prompt's list of tools
    would make the engine compute the whole conversation after that list again.
    """

    def __init__(self, body: Body) -> None:
        self._functions: list[Json] = []
        self._deferred: dict[str, Json] = {}
        self._found: set[str] = set()
        for tool in (Body(given, "A tool") for given in body.take("tools", list, [])):
            if tool.raw("type", "custom") != "custom":
                continue  # A hosted tool is not here to be run, so the model is not offered it.
            function = tool.options("name", "description", "strict", input_schema="parameters")
            self._functions.append(function)
            if tool.raw("defer_loading"):
                self._deferred[str(function.get("name"))] = function

    def describe_found(self, name: str) -> str:
        """The text that stands for a tool search's reference to the tool `name`."""
        if name not in self._deferred:
            return f"The tool {name} can now be called."
        self._found.add(name)
        definition = {"type": "function", "function": self._deferred[name]}
        return f"This tool can now be called: {json.dumps(definition, ensure_ascii=False)}"

    def options(self, choice: Body) -> Json:
        kinds = ["auto", "none", "any", "tool"]
        kind = check_choice("tool_choice", choice.raw("type", "auto"), kinds)
        mode = "required" if kind == "any" else kind
        tools = [
            function | {IN_HISTORY: True} if str(function.get("name")) in self._found else function
            for function in self._functions
        ]
        return {
            "tools": tools,
            "tool_choice": {"name": choice.take("name", str)} if kind == "tool" else mode,
            "parallel_tool_calls": not choice.take("disable_parallel_tool_use", bool, False),
        }


def _as_parts(block: Any, tools: _DeferrableTools) -> list[Any]:
    """Turn a block that stands for text, or for text and images, into those parts."""
    match block:
        case {"type": "tool_reference", "tool_name": str(name)}:
            text = tools.describe_found(name)
        case {"type": "document", "source": {"type": "text", "data": text}}:
            pass
        case {"type": "document", "source": {"type": "content", "content": parts}}:
            return _blocks(parts)
        case {"type": "search_result", "title": str(title), "source": str(url), "content": parts}:
            text = f"{title} ({url})\n{flatten(parts, 'A search result')}"
        case _:
            return [block]
    return [{"type": "text", "text": text}]


def _tool_result(block: Body, tools: _DeferrableTools) -> Message:
    parts = [part for raw in _blocks(block.raw("content", "")) for part in _as_parts(raw, tools)]
    if block.raw("is_error"):
        match parts:
            case [{"type": "text", "text": str(text)}, *others]:
                parts = [*_blocks(f"Error: {text}"), *others]
            case _:
                parts = [*_blocks("Error: "), *parts]
    return {"role": "tool", "content": parts, "tool_call_id": block.raw("tool_use_id")}


def _read_message(message: Body, tools: _DeferrableTools) -> list[Message]:
    """Turn an Anthropic message into ours. Each tool result becomes a message of its own."""
    role = check_choice("A role", message.raw("role"), ["user", "assistant", "system"])
    if role == "system":
        return _system(message.raw("content"))
    turn: Message = {"role": role, "content": [], "tool_calls": [], "reasoning_content": ""}
    results = []
    for raw in _blocks(message.raw("content")):
        block = Body(raw, "A content block")
        match block.raw("type"), role:
            case "tool_use", "assistant":
                turn["tool_calls"].append(block.options("id", "name", input="arguments"))
            case "thinking" | "redacted_thinking", "assistant":
                turn["reasoning_content"] += block.take("thinking", str, "")
            case str(kind), "assistant" if kind.endswith(("_tool_use", "_tool_result")):
                pass  # A hosted tool's work, from a conversation that began elsewhere.
            case "tool_result", "user":
                results.append(_tool_result(block, tools))
            case _:
                turn["content"] += _as_parts(raw, tools)
    return [*results, turn] if turn["content"] or not results else results


def _block(kind: str, value: Any) -> Json:
    if kind == "call":
        return {"type": "tool_use", "id": value.id, "name": value.name, "input": value.arguments}
    if kind == "reasoning":
        return {"type": "thinking", "thinking": value, "signature": ""}
    return {"type": "text", "text": value}


class Messages(ApiRequest):
    """A request to /v1/messages. A reply is a list of content blocks, streamed one at a time."""

    def read(self, body: Body) -> None:
        messages = _system(body.raw("system", ""))
        tools = _DeferrableTools(body)
        for raw in body.take("messages", list):
            messages += _read_message(Body(raw, "A message"), tools)
        messages = normalize(messages)
        self.prompts = [messages]
        modes = ["disabled", "enabled", "adaptive", "between_tools"]
        thinking, output = body.child("thinking", "display"), body.child("output_config")
        mode = check_choice("thinking", thinking.raw("type", "disabled"), modes)
        think = body.raw("enable_thinking", mode != "disabled")
        form, older_form = output.child("format"), body.child("output_format")
        self.options = fields.read_sampling(body, "max_tokens") | body.options(
            stop_sequences="stop"
        )
        self.options |= tools.options(body.child("tool_choice"))
        self.options |= fields.thinking_options(output.raw("effort"), think)
        self.options |= thinking.options(budget_tokens="thinking_budget")
        self.options |= fields.read_constraint(body, form if form.unread() else older_form)
        output.finish("task_budget")
        last = messages[-1]
        # A final assistant message is continued, unless the reply is constrained: a grammar must
        # start at the beginning of a reply.
        free = "schema" not in self.options and self.options["tool_choice"] in ("auto", "none")
        self.options["continue_final_message"] = (
            free and last["role"] == "assistant" and "tool_calls" not in last
        )
        body.finish(*_HARMLESS)
        self._id, self._index = new_id("msg_"), -1
        self._open: str | None = None  # The kind of segment whose block is being written.

    def response(self, replies: list[Reply]) -> Json:
        content = [_block(kind, value) for kind, value in segments(replies[0])]
        return self._message(content, _usage(replies[0])) | self._ending(replies[0])

    def start_events(self, prompt_tokens: int) -> Iterator[str]:
        message = self._message([], {"input_tokens": prompt_tokens, "output_tokens": 0})
        yield _event("message_start", message=message)

    def piece_events(self, index: int, piece: Piece) -> Iterator[str]:
        for kind, value in segments(piece):
            if kind != self._open or kind == "call":
                yield from self._close()
                self._open, self._index = kind, self._index + 1
                empty = _block(kind, value) | {"input": {}} if kind == "call" else _block(kind, "")
                yield _event("content_block_start", index=self._index, content_block=empty)
            if kind == "call":
                delta = {"type": "input_json_delta", "partial_json": arguments_text(value)}
            else:
                field = "thinking" if kind == "reasoning" else "text"
                delta = {"type": f"{field}_delta", field: value}
            yield _event("content_block_delta", index=self._index, delta=delta)

    def end_events(self, replies: list[Reply]) -> Iterator[str]:
        yield from self._close()
        yield _event("message_delta", delta=self._ending(replies[0]), usage=_usage(replies[0]))
        yield _event("message_stop")

    def keep_alive_event(self) -> str:
        return _event("ping")

    @staticmethod
    def error_body(status: int, message: str, code: str | None = None) -> Json:
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        if code == TOO_LONG:  # Anthropic's API has no error codes, so clients look for these words.
            message = f"prompt is too long: {message}"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _close(self) -> list[str]:
        return [_event("content_block_stop", index=self._index)] if self._open else []

    def _ending(self, reply: Reply) -> Json:
        if reply.finish_reason == "tool_calls":
            reason = "tool_use"
        elif reply.finish_reason == "stop":
            reason = "end_turn" if reply.stop is None else "stop_sequence"
        elif reply.generated_tokens < self.options.get("max_tokens", 0):
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        stop = reply.stop if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        ending = {"stop_reason": None, "stop_sequence": None}
        return head | {"content": content, **ending, "usage": usage}


def _event(name: str, **data: Any) -> str:
    return event({"type": name, **data})


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": reply.cached_tokens,
        "output_tokens": reply.generated_tokens,
    }
