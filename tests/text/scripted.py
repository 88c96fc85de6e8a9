"""Models that have Qwen3.5's kind of template, and say what a test wants them to."""

import numpy as np

from tests import checkpoints

SMALL = (checkpoints.ROOT / "tests/hybrid_template.jinja").read_text()
LARGE = "{% set large = true %}" + SMALL


def write_model(folder, template):
    checkpoints.write_folder(folder, max_position_embeddings=4096, rope_scaling=None)
    (folder / "chat_template.jinja").write_text(template)
    return folder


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
