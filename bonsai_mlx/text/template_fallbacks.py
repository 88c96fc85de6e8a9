"""Fallbacks for chat templates that refuse some messages of a conversation, or skip them.

The conversation is said again in plainer forms until the template shows all of it. Every message
stays in its place, since moving one up would invalidate the cached prefix.

An *aside* is a user's message that asks no new question, such as a later system message. Qwen's
templates drop the reasoning before the last question, so a reminder among tool calls would
otherwise rewrite the whole turn. They do not count a message in <tool_response> tags as a question,
so an aside is disguised in those tags, which are then taken out of the prompt.
"""

import re
import secrets
from collections.abc import Callable, Collection
from itertools import groupby, takewhile

from bonsai_mlx.base.errors import ContextLengthError, InputError
from bonsai_mlx.text.messages import Message

Render = Callable[[list[Message]], str]

_ASIDE = "is_aside"  # The key that marks one.
_REMINDER = "<system-reminder>"  # How Claude Code opens a reminder that it sends as the user's.
# The lone surrogates, which no valid text holds, tell these tags from the template's own.
_DISGUISE = ("<tool_response>\ud801", "\ud801</tool_response>")


def render_every_message(messages: list[Message], render: Render) -> str:
    """Render the messages as they are, or else in the first plainer form that loses none."""
    lost: list[int] = []
    for restate in (_with_reminders_as_asides, _with_one_system_message, None):
        messages = restate(messages) if restate else _in_plain_turns(messages, lost)
        try:
            prompt, lost = render(messages), _lost(messages, render)
        except InputError as refusal:
            if isinstance(refusal, ContextLengthError) or not restate:
                raise
            lost = []
            continue
        if not lost:
            return prompt
    role, content = messages[lost[0]]["role"], messages[lost[0]]["content"]
    raise InputError(f"This model's chat template leaves out the {role}'s message {content!r:.60}.")


def disguised(message: Message) -> Message:
    if _ASIDE not in message:
        return message
    opening, closing = _DISGUISE
    return {"role": "user", "content": f"{opening}{message['content'].strip()}{closing}"}


def undisguised(prompt: str) -> str:
    return re.sub("|".join(_DISGUISE), "", prompt)


def _lost(messages: list[Message], render: Render) -> list[int]:
    """The indexes of the messages that a template skips, found by rendering them with marks."""
    if len(messages) == 1 and messages[0]["role"] == "user":
        return []
    mark = secrets.randbelow(10**12)
    marked = [
        m | {"content": f"{m['content']}({mark}-{n})"} if m["content"] else m
        for n, m in enumerate(messages)
    ]
    shown = set(re.findall(rf"\({mark}-(\d+)\)", render(marked)))
    return [n for n, message in enumerate(messages) if message["content"] and str(n) not in shown]


def _with_reminders_as_asides(messages: list[Message]) -> list[Message]:
    """Mark the reminders that follow a tool's result, with only other reminders between."""
    marked, follows_a_result = [], False
    for message in messages:
        role, is_reminder = message["role"], message["content"].lstrip().startswith(_REMINDER)
        if follows_a_result and role == "user" and is_reminder:
            marked.append(_as_aside(message))
        else:
            marked.append(message)
            follows_a_result = role == "tool" or (follows_a_result and role == "system")
    return marked


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Join the first system messages, make later ones asides, and see that there is a question."""
    texts = [m["content"] for m in takewhile(lambda m: m["role"] == "system", messages)]
    rest = [_as_aside(m) if m["role"] == "system" else m for m in messages[len(texts) :]]
    has_question = any(message["role"] == "user" and _ASIDE not in message for message in rest)
    first = {"role": "system" if has_question else "user", "content": "\n\n".join(texts)}
    return [first, *rest] if texts or not has_question else rest


def _in_plain_turns(messages: list[Message], lost: Collection[int]) -> list[Message]:
    """Say system messages and the `lost` ones as the plain turns that every template shows."""
    plain: list[Message] = []
    for n, message in enumerate(messages):
        if n in lost and "tool_calls" in message:  # Some templates show only the calls.
            plain.append({"role": "assistant", "content": message["content"]})
            plain.append(message | {"content": ""})
        elif message["role"] == "system" or (n in lost and message["role"] == "tool"):
            plain.append({"role": "user", "content": message["content"]})
        else:
            plain.append(message)
    turns: list[Message] = []
    for is_users, run in groupby(plain, key=lambda message: message["role"] == "user"):
        if is_users:
            turns.append({"role": "user", "content": "\n\n".join(m["content"] for m in run)})
        else:
            turns += run
    return turns


def _as_aside(message: Message) -> Message:
    return message | {"role": "user", _ASIDE: True}
