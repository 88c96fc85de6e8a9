"""Plainer ways to say a conversation, for templates that refuse or skip some of its messages.

Each keeps every message in its place, since moving one up would spoil the cached prompt.
"""

from collections.abc import Collection, Sequence
from itertools import groupby, takewhile

from bonsai_mlx.text.messages import Message

# Marks a user's message that asks no new question. Qwen's templates drop the reasoning before the
# last question, so a reminder in the midst of tool calls would otherwise rewrite the whole turn.
ASIDE = "is_aside"

_REMINDER = "<system-reminder>"  # How Claude Code opens a reminder that it sends as the user's.


def with_reminders_as_asides(messages: Sequence[Message]) -> list[Message]:
    """Mark the reminders that follow a tool's result, with only other reminders between."""
    marked, follows_a_result = [], False
    for message in messages:
        role = message["role"]
        if (
            follows_a_result
            and role == "user"
            and message["content"].lstrip().startswith(_REMINDER)
        ):
            marked.append(message | {ASIDE: True})
        else:
            marked.append(message)
            follows_a_result = role == "tool" or (follows_a_result and role == "system")
    return marked


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """For templates that take one only at the start, and that want a question from the user."""
    texts = [m["content"] for m in takewhile(lambda m: m["role"] == "system", messages)]
    rest = [_as_aside(m) if m["role"] == "system" else m for m in messages[len(texts) :]]
    is_asked = any(message["role"] == "user" and ASIDE not in message for message in rest)
    first = {"role": "system" if is_asked else "user", "content": "\n\n".join(texts)}
    return [first, *rest] if texts or not is_asked else rest


def in_plain_turns(messages: Sequence[Message], lost: Collection[int]) -> list[Message]:
    """For templates that skip the messages at the `lost` places, or know no system message."""
    plain: list[Message] = []
    for n, message in enumerate(messages):
        if n in lost and "tool_calls" in message:  # Some templates show only the calls.
            plain += [
                {"role": "assistant", "content": message["content"]},
                message | {"content": ""},
            ]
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
    return message | {"role": "user", ASIDE: True}
