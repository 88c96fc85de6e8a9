"""Random hybrids that have Qwen3.5's kind of template, and say what a test wants them to."""

from dataclasses import replace

import numpy as np

from bonsai_mlx.convert.converter import write_gguf
from tests import checkpoints
from tests.random_hybrid import random_hybrid, tokens

SMALL = (checkpoints.ROOT / "tests/hybrid_template.jinja").read_text()
LARGE = "{% set large = true %}" + SMALL


def write_model(folder, template):
    vocabulary, path = replace(tokens(), chat_template=template), folder / "hybrid.gguf"
    write_gguf(replace(random_hybrid(), vocabulary=vocabulary), path, "pq2_0")
    return path


def saying(text):
    """A logits processor that much prefers the text's next token, and then the end."""
    script, prompt = checkpoints.tokenizer().encode(f"{text}<|im_end|>").ids, []

    def processor(tokens, logits):
        prompt[:] = prompt or tokens
        said = len(tokens) - len(prompt)
        return logits + 1000 * (np.arange(len(logits)) == script[min(said, len(script) - 1)])

    return processor


def xml_call(name="f", /, **texts):
    inside = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"
