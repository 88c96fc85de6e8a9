"""OpenAI's /v1/responses."""

import json
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from bonsai_mlx.base.checks import check_choice
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.reply import Piece, Reply
from bonsai_mlx.protocols import fields
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.request import ApiRequest, Json, event, new_id, segments
from bonsai_mlx.text.messages import Message, arguments_text, flatten, normalize

# For each kind of segment: the item's type, the prefix of its id, and the name of its deltas.
_ITEMS = {
    "reasoning": ("reasoning", "rs_", "reasoning_text"),
    "text": ("message", "msg_", "output_text"),
    "call": ("function_call", "fc_", "function_call_arguments"),
}
# Hosted tools' work, from a conversation that began elsewhere. What they found is in the replies.
_HOSTED = (
    "web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call",
    "mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response",
    "tool_search_call", "tool_search_output",
)  # fmt: skip
_HARMLESS = (
    "client_metadata", "stream_options", "context_management", "access_programs", "storage_routing",
    "max_tool_calls",  # This limit counts only hosted tools.
)  # fmt: skip


def _messages(items: Iterable[Any]) -> list[Message]:
    """Turn input items into messages.

    An assistant's turn arrives as several items (reasoning, text and tool calls), which are joined.
    """
    messages: list[Message] = []

    def assistant() -> Message:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    def add(key: str, text: str) -> None:
        turn = assistant()
        turn[key] = "\n\n".join(filter(None, [turn.get(key), text]))

    for given in items:
        item = Body(given, "An input item")
        match item.take("type", str, "message"):
            case "message" if (role := item.take("role", str)) != "assistant":
                messages.append({"role": role, "content": item.raw("content")})
            case "message":
                add("content", flatten(item.raw("content"), "A message", media=True))
            case "function_call" | "custom_tool_call":
                call = item.options("arguments", "input", call_id="id")
                call["name"] = fields.function_name(given)
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                result = item.options(output="content", call_id="tool_call_id")
                messages.append({"role": "tool", **result})
            case "reasoning":
                parts = (Body(part, "A reasoning part") for part in item.take("content", list, []))
                add("reasoning_content", "".join(part.take("text", str) for part in parts))
            case hosted if hosted in _HOSTED:
                pass
            case other:
                raise InputError(f"An input item of type {other!r:.40} is not supported.")
    return normalize(messages)


def _functions(tools: list[Any]) -> dict[str, Json]:
    """Each function by the model's name for it. Codex sends MCP servers' tools in namespaces."""
    functions = []
    for tool in tools:
        group = Body(tool, "A tool")
        if group.take("type", str) == "namespace":
            within = {"namespace": group.take("name", str)}
            members = fields.functions_in(group.take("tools", list))
            functions += [member | within for member in members]
        else:
            functions += fields.functions_in([tool])
    return {fields.function_name(function): function for function in functions}


def _status(reply: Reply) -> str:
    return "incomplete" if reply.finish_reason == "length" else "completed"


class Responses(ApiRequest):
    """A request to /v1/responses.

    A reply is a list of output items. The methods that yield a stream's events also build that
    list, so a response that is not streamed runs them too.
    """

    length_field = "max_output_tokens"

    def read(self, body: Body) -> None:
        previous = body.take("previous_response_id", str, "")
        given = body.raw("input", [] if previous else None)
        items = given if isinstance(given, list) else [{"role": "user", "content": given}]
        self._conversation = self.store.conversation(previous, items)
        self._to_store = body.take("store", bool, True)
        turns = _messages(map(json.loads, self._conversation))
        self.prompts = [turns]
        tools, choice = body.take("tools", list, []), body.raw("tool_choice", "auto")
        self._functions, text = _functions(tools), body.child("text")
        offered = [
            {"name": name, **Body(function).options("description", "parameters", "strict")}
            for name, function in self._functions.items()
        ]
        self.options = fields.read_sampling(body, self.length_field)
        self.options |= body.options("parallel_tool_calls", instructions="system")
        self.options |= fields.tool_options(offered, choice)
        self.options |= fields.read_constraint(body, text.child("format"))
        effort = body.child("reasoning", "summary").raw("effort")
        self.options |= fields.thinking_options(effort, body.raw("enable_thinking"))
        fields.accept_verbosity(text)
        text.finish()
        body.accept_only("background", False)
        truncation = body.raw("truncation", "disabled")
        if check_choice("truncation", truncation, ["auto", "disabled"]) == "auto":
            self.truncatable = turns
        body.accept_only("top_logprobs", 0)
        if "message.output_text.logprobs" in body.take("include", list, []):
            raise InputError("Log-probabilities are served by /v1/chat/completions.")
        metadata = body.raw("metadata", {})
        fields.finish_openai(body, *_HARMLESS)

        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "previous_response_id": previous or None,
            "store": self._to_store,
            "instructions": self.options.get("system"),
            "metadata": metadata,
            "tools": tools,
            "tool_choice": choice,
            "parallel_tool_calls": self.options.get("parallel_tool_calls", True),
            "temperature": self.options.get("temperature"),
            "top_p": self.options.get("top_p"),
            "error": None,
            "incomplete_details": None,
        }
        self._output: list[Json] = []
        self._open: str | None = None  # The kind of segment whose item is being written.
        self._sequence = count()

    def response(self, replies: list[Reply]) -> Json:
        list(self.piece_events(0, replies[0]))  # Making the events builds the output.
        list(self._close(_status(replies[0])))
        return self._finished(replies[0])

    def start_events(self, prompt_tokens: int) -> Iterator[str]:
        return (self._progress(name) for name in ("created", "in_progress"))

    def keep_alive_event(self) -> str:
        """A progress event, since Codex does not count a comment as a sign of life."""
        return self._progress("in_progress")

    def end_events(self, replies: list[Reply]) -> Iterator[str]:
        yield from self._close(_status(replies[0]))
        response = self._finished(replies[0])
        yield self._event(response["status"], response=response)

    def abandon(self) -> None:
        """Store the partial response, to which the client may refer in its next turn."""
        if self._output:
            list(self._close("incomplete"))
            self._store_once(self._head | {"status": "cancelled", "output": self._output})

    def error_event(self, status: int, message: str) -> str:
        """End the stream as failed. Codex retries a server_error, but not an invalid_prompt."""
        error = {"code": "server_error" if status >= 500 else "invalid_prompt", "message": message}
        closed = "".join(self._close("incomplete"))
        response = self._head | {"status": "failed", "output": self._output, "error": error}
        if self._output:
            self._store_once(response)
        return closed + self._event("failed", response=response)

    def piece_events(self, index: int, piece: Piece | Reply) -> Iterator[str]:
        """Add a piece, or a whole reply, to the output items, and yield the events that say so."""
        for kind, value in segments(piece):
            if kind != self._open or kind == "call":
                yield from self._close()
                yield from self._begin(kind, value)
            item, text = self._output[-1], arguments_text(value) if kind == "call" else value
            if kind == "call":
                item["arguments"] = text
            else:
                item["content"][0]["text"] += text
            yield self._item_event(f"{_ITEMS[kind][2]}.delta", delta=text)

    def _begin(self, kind: str, value: Any) -> Iterator[str]:
        item_type, prefix, name = _ITEMS[kind]
        item: Json = {"type": item_type, "id": new_id(prefix), "status": "in_progress"}
        if kind == "call":
            function = self._functions.get(value.name, {"name": value.name})
            item |= Body(function).options("name", "namespace")
            item |= {"call_id": value.id, "arguments": ""}
        elif kind == "text":
            item |= {"content": [], "role": "assistant"}
        else:
            item |= {"content": [], "summary": []}
        self._open = kind
        self._output.append(item)
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=item)
        if kind != "call":
            lists: Json = {"annotations": [], "logprobs": []} if kind == "text" else {}
            item["content"].append({"type": name, "text": ""} | lists)
            yield self._item_event("content_part.added", part=item["content"][0])

    def _close(self, status: str = "completed") -> Iterator[str]:
        """End the open output item, if there is one."""
        if not self._open:
            return
        item, done = self._output[-1], f"{_ITEMS[self._open][2]}.done"
        if self._open == "call":
            yield self._item_event(done, name=item["name"], arguments=item["arguments"])
        else:
            yield self._item_event(done, text=item["content"][0]["text"])
            yield self._item_event("content_part.done", part=item["content"][0])
        # A tool call that was cut short arrives as text, so a function_call item is always whole.
        item["status"] = "completed" if self._open == "call" else status
        self._open = None
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finished(self, reply: Reply) -> Json:
        cut = reply.finish_reason == "length"
        cached = {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0}
        thought = len(self.tokenizer.encode(reply.reasoning or "", markers=False))
        response = self._head | {
            "status": _status(reply),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": self._output,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": reply.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": min(thought, reply.generated_tokens)},
                "total_tokens": reply.prompt_tokens + reply.generated_tokens,
            },
        }
        self._store_once(response)
        return response

    def _store_once(self, response: Json) -> None:
        if self._to_store:
            self._to_store = False
            self.store.add(response, self._conversation)

    def _progress(self, name: str) -> str:
        response = self._head | {"status": "in_progress", "output": self._output}
        return self._event(name, response=response)

    def _item_event(self, name: str, /, **data: Any) -> str:
        """An event about the contents of the open output item."""
        data |= {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        if self._open != "call":
            data["content_index"] = 0
        if "output_text" in name:
            data["logprobs"] = []
        return self._event(name, **data)

    def _event(self, name: str, /, **data: Any) -> str:
        head = {"type": f"response.{name}", "sequence_number": next(self._sequence)}
        return event(head | data)
