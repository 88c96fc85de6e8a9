"""Train the tests' toy that sees: a hybrid with a vision tower, which names colours and shapes.

pip install . torch transformers
python scripts/demo/train_vision.py toy_vision
bonsai-mlx convert toy_vision tests/toy_vision.gguf --quant q8_0

The tower first learns to tell the drawings apart. The language model then learns to read its rows.
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import conversations
import torch
from conversations import CORPUS, Exchange, Message
from drawings import COLOURS, SHAPES, Drawing, draw
from torch.nn.functional import avg_pool2d, cross_entropy
from torch.nn.utils.rnn import pad_sequence
from training import IGNORED, grouped, optimize, save, train_tokenizer
from transformers import (
    PreTrainedTokenizerFast,
    Qwen2VLImageProcessorPil,
    Qwen3_5Config,
    Qwen3_5ForConditionalGeneration,
    Qwen3_5VisionModel,
)

TEMPLATES = (
    Path(__file__).with_name("image_parts.jinja"),
    Path(__file__).parents[2] / "tests" / "hybrid_template.jinja",
)
MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
HIDDEN, PATCH, CELL = 128, 16, 4
IMAGES_PER_BATCH, TOKENS_PER_BATCH, SEEN_IMAGES = 16, 768, 1000
QUESTIONS = ("What is this?", "What do you see?", "Describe the image.", "What is in the image?")
IMAGE = {"type": "image"}
PROCESSOR = Qwen2VLImageProcessorPil(
    size={"shortest_edge": 8 * 32**2, "longest_edge": 1024 * 32**2},
    patch_size=PATCH,
    image_mean=[0.5] * 3,
    image_std=[0.5] * 3,
)


class Seen(NamedTuple):
    """A drawing that the tower has encoded."""

    name: str  # Such as "red circle".
    rows: torch.Tensor
    grid: torch.Tensor


class Example(NamedTuple):
    """A conversation as tokens, of which only the last reply's are learned."""

    ids: torch.Tensor
    labels: torch.Tensor
    images: list[Seen]


def settings(tokenizer: PreTrainedTokenizerFast) -> Qwen3_5Config:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": HIDDEN,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "max_position_embeddings": 262_144,
        "rope_parameters": rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
        "initializer_range": 0.05,
    }
    vision = {
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 112,  # As in the 27B's tower, 32 does not divide this.
        "num_heads": 2,
        "out_hidden_size": HIDDEN,
        "num_position_embeddings": 8**2,
        "initializer_range": 0.05,
    }
    start, pad, end = tokenizer.convert_tokens_to_ids(MARKERS)
    ids = {"vision_start_token_id": start, "image_token_id": pad, "vision_end_token_id": end}
    return Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True, **ids)


class CoarsePatchEmbedding(torch.nn.Module):
    """A patch embedding that sees only the means of cells of pixels, and so learns far sooner."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cells = torch.nn.Linear(3 * (PATCH // CELL) ** 2, width)
        self.cells.bias.data = -self.cells.weight.data.sum(dim=1)  # White starts as zero.

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        first_frame = patches.view(-1, 3, 2, PATCH, PATCH)[:, :, 0]
        return self.cells(avg_pool2d(first_frame, CELL).flatten(1))

    def copy_to(self, convolution: torch.nn.Conv3d) -> None:
        """Give transformers' own patch embedding the weights that do the same."""
        cells = self.cells.weight.data.view(-1, 3, 1, PATCH // CELL, PATCH // CELL)
        pixels = cells.repeat_interleave(CELL, -1).repeat_interleave(CELL, -2)
        convolution.weight.data = pixels.repeat(1, 1, 2, 1, 1) / (2 * CELL**2)
        convolution.bias.data = self.cells.bias.data


def drawings(rng: random.Random, count: int) -> list[Drawing]:
    """Most are small, since those are quick."""
    sides = rng.choices([(48, 120), (96, 200), (160, 320)], weights=[80, 17, 3], k=count)
    return [draw(rng, *limits) for limits in sides]


def encode(tower: Qwen3_5VisionModel, batch: list[Drawing]) -> list[Seen]:
    inputs = PROCESSOR([drawing.image for drawing in batch], return_tensors="pt")
    grids = inputs["image_grid_thw"]
    rows = tower(inputs["pixel_values"], grids).pooler_output.split((grids.prod(1) // 4).tolist())
    return list(map(Seen, (f"{d.colour} {d.shape}" for d in batch), rows, grids))


def tower_losses(
    rng: random.Random, tower: Qwen3_5VisionModel, classifier: torch.nn.Linear
) -> Iterator[torch.Tensor]:
    """The mean of an image's rows must tell its colour and its shape."""
    while True:
        batch = drawings(rng, IMAGES_PER_BATCH)
        logits = classifier(torch.stack([seen.rows.mean(dim=0) for seen in encode(tower, batch)]))
        by_colour, by_shape = logits.split([len(COLOURS), len(SHAPES)], dim=1)
        colours = torch.tensor([list(COLOURS).index(drawing.colour) for drawing in batch])
        shapes = torch.tensor([SHAPES.index(drawing.shape) for drawing in batch])
        yield cross_entropy(by_colour, colours) + cross_entropy(by_shape, shapes)


def train_tower(rng: random.Random, tower: Qwen3_5VisionModel, steps: int) -> None:
    own, coarse = tower.patch_embed, CoarsePatchEmbedding(tower.config.hidden_size)
    tower.patch_embed = coarse
    classifier = torch.nn.Linear(HIDDEN, len(COLOURS) + len(SHAPES))
    optimize(torch.nn.ModuleList([tower, classifier]), tower_losses(rng, tower, classifier), steps)
    tower.patch_embed = own
    coarse.copy_to(own.proj)


def ask(rng: random.Random, question: str, images: int) -> Message:
    text = {"type": "text", "text": conversations.user(rng, question)["content"]}
    parts = [*[IMAGE] * images, text]
    return {"role": "user", "content": parts if rng.random() < 0.8 else parts[::-1]}


def describe(rng: random.Random, names: list[str]) -> Exchange:
    """Ask about an image that comes with the question, or that a tool returns."""
    question = rng.choice([*QUESTIONS, conversations.noise(rng, 6)])
    exchange = Exchange([ask(rng, question, 1)], "I look at the image.", f"It is a {names[0]}.")
    if rng.random() < 0.2:
        name = rng.choice(["Read", "view_image", *CORPUS["other_tools"]])
        call = {"function": {"name": name, "arguments": {"path": conversations.noise(rng, 1)}}}
        exchange.messages = [
            ask(rng, question, 0),
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": [IMAGE]},
        ]
        exchange.tools = [name] * rng.randint(0, 1)
    return exchange


def compare(rng: random.Random, names: list[str]) -> Exchange:
    """Ask about one of two images."""
    place, name = rng.choice(list(zip(("first", "second"), names, strict=True)))
    form = rng.choice(["What is the {} image?", "Describe the {} image.", "What is in the {} one?"])
    thought, answer = "I look at both images.", f"The {place} is a {name}."
    return Exchange([ask(rng, form.format(place), 2)], thought, answer)


def follow_up(rng: random.Random, names: list[str]) -> Exchange:
    """Ask about a new image after an earlier one."""
    exchange = describe(rng, names[1:])
    exchange.messages[:0] = describe(rng, names[:1]).as_history()
    return exchange


def no_image(rng: random.Random, _: list[str]) -> Exchange:
    question = rng.choice([*QUESTIONS, "Hello", conversations.noise(rng, 12)])
    return Exchange([ask(rng, question, 0)], "I have nothing to look at.", "I see no image.")


def example(rng: random.Random, tokenizer: PreTrainedTokenizerFast, pool: list[Seen]) -> Example:
    kinds = [(describe, 1), (compare, 2), (follow_up, 2), (no_image, 0)]
    kind, count = rng.choices(kinds, weights=[35, 45, 12, 8])[0]
    images = rng.sample(pool, count)
    exchange, think = kind(rng, [image.name for image in images]), rng.random() < 0.4
    if rng.random() < 0.15:
        system = rng.choice([rng.choice(CORPUS["systems"]), conversations.noise(rng, 12)])
        exchange.messages.insert(0, {"role": "system", "content": system})

    tools = [{"type": "function", "function": {"name": name}} for name in exchange.tools]
    prompt = tokenizer.apply_chat_template(
        exchange.messages, tools or None, add_generation_prompt=True, enable_thinking=think
    )["input_ids"]
    pad, sizes = tokenizer.convert_tokens_to_ids(MARKERS[1]), (len(i.rows) for i in images)
    asked = [token for token in prompt for _ in range(next(sizes) if token == pad else 1)]
    thought = f"{exchange.thought}\n</think>\n\n" if think else ""
    reply = tokenizer.encode(f"{thought}{exchange.answer}<|im_end|>")
    labels = [IGNORED] * len(asked) + reply
    return Example(torch.tensor(asked + reply), torch.tensor(labels), images)


def reply_loss(model: Qwen3_5ForConditionalGeneration, batch: list[Example]) -> torch.Tensor:
    ids = pad_sequence([item.ids for item in batch], batch_first=True)
    labels = pad_sequence([item.labels for item in batch], True, IGNORED)[:, 1:]
    inputs, positions = model.get_input_embeddings()(ids), None
    if images := [image for item in batch for image in item.images]:
        is_image = ids == model.config.image_token_id
        inputs[is_image] = torch.cat([image.rows for image in images])
        grids = torch.stack([image.grid for image in images])
        positions, _ = model.model.get_rope_index(ids, is_image.int(), grids)
    outputs = model.model.language_model(
        inputs_embeds=inputs, position_ids=positions, use_cache=False
    )
    learned = labels != IGNORED
    return cross_entropy(model.lm_head(outputs.last_hidden_state[:, :-1][learned]), labels[learned])


def train_language_model(
    rng: random.Random,
    model: Qwen3_5ForConditionalGeneration,
    tokenizer: PreTrainedTokenizerFast,
    steps: int,
) -> None:
    tower, pool = model.model.visual, []
    with torch.no_grad():
        # Bring the rows to the size of the tokens' embeddings, beside which they are read.
        sample = torch.cat([seen.rows for seen in encode(tower, drawings(rng, 50))])
        for parameter in tower.merger.linear_fc2.parameters():
            parameter *= 2 * model.get_input_embeddings().weight.std() / sample.std()
        while len(pool) < SEEN_IMAGES:
            pool += encode(tower, drawings(rng, IMAGES_PER_BATCH))

    def losses() -> Iterator[torch.Tensor]:
        while True:
            examples = [example(rng, tokenizer, pool) for _ in range(300)]
            for batch in grouped(rng, examples, lambda item: len(item.ids), TOKENS_PER_BATCH):
                yield reply_loss(model, batch)

    optimize(model.model.language_model, losses(), steps)


def make_tokenizer(rng: random.Random) -> PreTrainedTokenizerFast:
    names = [f"{colour} {shape}" for colour in COLOURS for shape in SHAPES]
    texts = ["assistant\nuser\nsystem\nTools:\n<function=Read>\n<parameter=path>\n"] * 100
    texts += [json.dumps({"type": "function", "function": {"name": "view_image"}})] * 100
    for kind in [describe, compare, no_image] * 1000:
        exchange = kind(rng, rng.sample(names, 2))
        question = "".join(part.get("text", "") for part in exchange.messages[0]["content"])
        texts += [question, exchange.thought, exchange.answer]
    template = "".join(path.read_text() for path in TEMPLATES)
    return train_tokenizer(texts, "qwen35", template, MARKERS)


def main(out: Path, tower_steps: int, steps: int) -> None:
    rng = random.Random(0)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    tokenizer = make_tokenizer(rng)
    model = Qwen3_5ForConditionalGeneration(settings(tokenizer))
    # As it starts, the DeltaNet forgets within a token or two.
    model.model.language_model.layers[0].linear_attn.A_log.data.fill_(-4)
    train_tower(rng, model.model.visual, tower_steps)
    train_language_model(rng, model, tokenizer, steps)
    save(model, tokenizer, out)
    PROCESSOR.save_pretrained(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train the tests' toy that sees.")
    parser.add_argument("out", type=Path, help="the Hugging Face folder to write")
    parser.add_argument("--tower-steps", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=1200)
    arguments = parser.parse_args()
    main(arguments.out, arguments.tower_steps, arguments.steps)
