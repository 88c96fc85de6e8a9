"""A conversation with every kind of message, and transformers' rendering of templates."""

from transformers import PreTrainedTokenizerFast

from tests import checkpoints

CALL = {"type": "function", "function": {"name": "get_weather", "arguments": {"city": "Zürich"}}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi.", "reasoning_content": "A greeting."},
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "sunny"},
    {"role": "tool", "content": "warm"},
]


def oracle_for(source):
    return PreTrainedTokenizerFast(tokenizer_object=checkpoints.tokenizer(), chat_template=source)
