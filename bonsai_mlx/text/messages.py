"""OpenAI-style messages, checked and put into the one form that chat templates understand.

Templates drop in silence what they do not know, such as list content or a `developer` role.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from bonsai_mlx.base.checks import check_text
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import parse_json
from bonsai_mlx.text.image_parts import ImagePart
from bonsai_mlx.text.parser import ToolCall
from bonsai_mlx.text.thinking import THINK, THINK_END

Message = dict[str, Any]

IMAGE = "\ud802"  # Stands for an image in the text for a template. No valid text has a surrogate.
ONLY_TEXT = "you can read only text."

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_TEXTS = ("text", "input_text", "output_text")
_IMAGES = ("image", "image_url", "input_image")
# What the model is told was left out, by the type of the part in any API.
_MEDIA = {
    **dict.fromkeys(_IMAGES, "An image"),
    **dict.fromkeys(("document", "file", "input_file"), "A file"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "A recording"),
    **dict.fromkeys(("video", "video_url", "input_video"), "A video"),
}
_WHAT_IS_READ = "bonsai-mlx reads only text and images"
_WHO_SHOWS = "only a user or a tool can show one"


@dataclass(frozen=True)
class Parts:
    """The content of a message that has images: its texts and its images, in order."""

    items: Sequence[str | ImagePart]

    @property
    def images(self) -> list[ImagePart]:
        return [item for item in self.items if isinstance(item, ImagePart)]

    def joined(self, shown: Mapping[ImagePart, str], notes: Mapping[ImagePart, str]) -> str:
        """One text. Texts and notes get lines of their own, but nothing is put around an image."""
        pieces = []
        for is_shown, run in groupby(self.items, key=lambda item: item in shown):
            spellings = shown if is_shown else notes
            texts = [item if isinstance(item, str) else spellings[item] for item in run]
            pieces.append(("" if is_shown else "\n").join(texts))
        return "".join(pieces)


def normalize(messages: Sequence[object]) -> list[Message]:
    """Check a conversation, and give each message a known role, and text or `Parts` as content."""
    if not isinstance(messages, list | tuple):
        raise InputError(f"Messages come in a list, not as {type(messages).__name__}.")
    if not messages:
        raise InputError("There are no messages to reply to.")
    question, new, end = _last_question(_roles(messages)), new_question(messages), len(messages) - 1
    checked = [
        _message(m, f"Message {n + 1}", n < question, media=n not in new, last=n == end)
        for n, m in enumerate(messages)
    ]
    return _with_results_in_order(checked)


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Sort tools' results by their calls. Templates pair the two by position, not by id."""
    ordered: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", []) if ordered else []
        places = {call.get("id"): n for n, call in reversed(list(enumerate(calls)))}
        group = list(run)
        if is_result and all(message.get("tool_call_id", "") in places for message in group):
            group.sort(key=lambda message: places[message["tool_call_id"]])
        ordered += group
    return ordered


def _roles(messages: Sequence[object]) -> list[object]:
    return [message.get("role") if isinstance(message, Mapping) else None for message in messages]


def _last_question(roles: Sequence[object]) -> int:
    return max((n for n, role in enumerate(roles) if role == "user"), default=-1)


def new_question(messages: Sequence[object]) -> range:
    """The places of the messages, up to the user's last, that came with no reply between.

    Only these can be sent again without their images: a client resends all the rest with every
    turn. And some agents hand over a tool's image in a user's message after the result.
    """
    roles = _roles(messages)
    first = last = _last_question(roles)
    while first > 0 and roles[first - 1] not in ("assistant", "tool"):
        first -= 1
    if "tool" in roles[last:]:
        return range(0)
    follows_a_result = first > 0 and roles[first - 1] == "tool"
    return range(first + 1 if follows_a_result else first, last + 1)


def with_images(messages: Sequence[Any], parts: Sequence[Message]) -> list[Any]:
    """Return the messages, with these image parts before the text of the user's last message."""
    place = _last_question(_roles(messages))
    if place < 0:
        raise InputError("images go with a user's message, but there is none.", options=["images"])
    return [*messages[:place], with_parts_first(messages[place], parts), *messages[place + 1 :]]


def with_parts_first(message: Mapping[str, Any], parts: Sequence[Message]) -> Message:
    """Copy a message, with these parts before its own content."""
    content = message.get("content") or []
    own = content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
    return {**message, "content": [*parts, *own]}


def broken_off(message: Message) -> tuple[Message, bool]:
    """A reply to be continued, with its reasoning apart, and whether it is still thinking."""
    if "reasoning_content" in message or not message["content"].startswith(THINK):
        return message, bool(message.get("reasoning_content")) and not message["content"]
    thought, closed, _ = message["content"].removeprefix(THINK).lstrip("\n").partition(THINK_END)
    thought = thought.rstrip("\n") if closed else thought
    return message | {"content": "", "reasoning_content": thought}, not closed


def assistant_message(text: str, reasoning: str | None, calls: Sequence[ToolCall]) -> Message:
    """A reply as OpenAI's API would return it."""
    message: Message = {"role": "assistant", "content": text if text or not calls else None}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [openai_call(call) for call in calls]
    return message


def openai_call(call: ToolCall) -> Message:
    function = {"name": call.name, "arguments": arguments_text(call)}
    return {"id": call.id, "type": "function", "function": function}


def arguments_text(call: ToolCall) -> str:
    """A call's arguments as the string of JSON that the APIs send."""
    return json.dumps(call.arguments, ensure_ascii=False)


def _message(message: object, what: str, earlier: bool, *, media: bool, last: bool) -> Message:
    """Normalize one message. `what` names it in errors, and `earlier` is before the question."""
    if not isinstance(message, Mapping):
        raise InputError(f"{what} must be an object with a role and content.")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"{what} has the role {role!r:.40}; use one of {', '.join(_ROLES)}.")
    if message.get("function_call"):
        raise InputError(f"{what} has a function_call, which is not supported; use tool_calls.")
    if role != "assistant":
        content = _content(message, what, media=media)
        return {"role": _ROLES[role], "content": content, **_id_field(message, "tool_call_id")}

    content = flatten(message.get("content") or message.get("refusal") or "", what, media=media)
    result: Message = {"role": role, "content": content}
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    thought, closed, answer = content.partition(THINK_END)
    # A template may have opened the block itself. A tag in mid-text is only being talked about.
    unopened = earlier and not reasoning and THINK not in thought.lstrip().removeprefix(THINK)
    # If such a message is continued, only its tag tells that the reasoning is over.
    ends_at_the_tag = last and not (answer.strip("\n") or reasoning or message.get("tool_calls"))
    if closed and (thought.startswith(THINK) or unopened) and not ends_at_the_tag:
        thought = thought.lstrip().removeprefix(THINK)
        result |= {"content": answer.lstrip("\n"), "reasoning_content": thought.strip("\n")}
    if reasoning:
        result["reasoning_content"] = check_text(reasoning, f"{what}'s reasoning")
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise InputError(f"{what}'s tool_calls must be a list.")
        result["tool_calls"] = [_tool_call(call, what) for call in calls]
    return result


def _content(message: Mapping[str, Any], what: str, *, media: bool) -> str | Parts:
    """The content of any message but the assistant's. Ollama's `images` come before its text."""
    given, images = message.get("content"), message.get("images") or []
    if isinstance(given, Parts):  # The message was normalized before.
        return given
    if not isinstance(images, list | tuple):
        raise InputError(f"{what}'s images must be a list.")
    if images or (given is None and message["role"] == "tool"):
        given = given or []
    can_show = message["role"] in ("user", "tool")
    items = _items([{"type": "image", "image": image} for image in images], what, media, can_show)
    items += _items(given, what, media, can_show)
    texts = [item for item in items if isinstance(item, str)]
    return "\n".join(texts) if len(texts) == len(items) else Parts(items)


def flatten(content: object, what: str, *, media: bool = False) -> str:
    """Join a list of text parts. With `media`, an image or the like leaves a note in its place."""
    return "\n".join(map(str, _items(content, what, media, can_show=False)))


def note(noun: str, reason: str) -> str:
    """What the model reads in place of something that it does not get."""
    return f"[{noun} was left out here: {reason[0].lower()}{reason[1:]}]"


def _items(content: object, what: str, media: bool, can_show: bool) -> list[str | ImagePart]:
    """Read each part as text, or as an image if the message `can_show` one."""
    if not isinstance(content, list | tuple):
        return [check_text(content, f"{what}'s content")]
    items: list[str | ImagePart] = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind in _TEXTS:
            items.append(check_text(part.get("text"), f"{what}'s text"))
        elif kind == "refusal":
            items.append(check_text(part.get("refusal"), f"{what}'s refusal"))
        elif kind in _IMAGES and can_show:
            items.append(ImagePart.parse(part))
        elif isinstance(kind, str) and kind in _MEDIA:
            items.append(_left_out(kind, what, media))
        else:
            raise InputError(f"{what} has a part of type {kind!r:.40}; {_WHAT_IS_READ}.")
    return items


def _left_out(kind: str, what: str, media: bool) -> str:
    """The note for a part that no model gets. Without `media`, such a part is an error."""
    if media:
        return note(_MEDIA[kind], f"{_WHO_SHOWS}." if kind in _IMAGES else ONLY_TEXT)
    reason = _WHO_SHOWS if kind in _IMAGES else _WHAT_IS_READ
    raise InputError(
        f"{what} has {_MEDIA[kind].lower()} ({kind}), but {reason}. Send it again without."
    )


def _id_field(item: Any, key: str) -> Message:
    """The id under `key`, if there is one. An id serves only to pair a result with its call."""
    return {key: item[key]} if item.get(key) and isinstance(item[key], str) else {}


def _tool_call(call: object, what: str) -> Message:
    function = call.get("function", call.get("custom", call)) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(f"{what} has a tool call with no function.")
    arguments = function.get("arguments") or {}
    if not arguments and "input" in function:  # A custom tool's free text.
        arguments = {"input": function["input"]}
    if isinstance(arguments, str):  # Parsed, or some templates would quote them a second time.
        with suppress(InputError):  # A call that was cut off is shown as it was written.
            arguments = parse_json(arguments, f"{what}'s tool arguments")
    name = check_text(function.get("name"), f"{what}'s tool name")
    return {
        **_id_field(call, "id"),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
