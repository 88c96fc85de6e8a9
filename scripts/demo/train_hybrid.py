"""Train the tests' toy hybrid: rotated and ternary like Bonsai 2, with a draft layer.

pip install . torch transformers
python scripts/demo/train_hybrid.py tests/toy_hybrid.gguf
"""

import argparse
import json
import random
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import conversations
import numpy as np
import torch
from conversations import CORPUS, Exchange
from training import VOCABULARY, batches, save, texts_of, train, train_tokenizer
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig, Qwen3_5TextModel
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from bonsai_mlx.convert.converter import write_gguf
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.models.architecture import Role
from bonsai_mlx.models.loading.opening import open_checkpoint

TEMPLATE = Path(__file__).parents[2] / "tests" / "hybrid_template.jinja"
BLOCK, TOKENS_PER_BATCH, DRAFT_SHARE = 128, 512, 0.3
FACTS = ("Hello", "Why is the sky blue?", "Count to ten.")


def settings(*layers: str) -> Qwen3_5TextConfig:
    return Qwen3_5TextConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=len(layers),
        layer_types=[f"{kind}_attention" for kind in layers],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=256,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        max_position_embeddings=4096,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
        tie_word_embeddings=False,
        initializer_range=0.04,
    )


class Hybrid(Qwen3_5ForCausalLM):
    """transformers has no draft layer, so this adds one under the names that checkpoints use."""

    def __init__(self, config: Qwen3_5TextConfig) -> None:
        super().__init__(config)
        self.mtp = Qwen3_5TextModel(settings("full"))
        del self.mtp.embed_tokens
        self.mtp.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.mtp.pre_fc_norm_embedding = Qwen3_5RMSNorm(config.hidden_size)
        self.mtp.pre_fc_norm_hidden = Qwen3_5RMSNorm(config.hidden_size)
        for name, parameter in self.named_parameters():
            if name.endswith("A_log"):  # As they start, all heads forget within a token or two.
                parameter.data = torch.linspace(-6, -1, len(parameter))

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, **more: Any) -> CausalLMOutput:
        def loss(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            learned = targets >= 0
            logits = self.lm_head(states[:, :-1][learned])
            return torch.nn.functional.cross_entropy(logits, targets[learned])

        tokens, draft = self.model.embed_tokens(input_ids), self.mtp
        states = self.model(inputs_embeds=tokens, **more).last_hidden_state
        pairs = draft.pre_fc_norm_embedding(tokens[:, 1:]), draft.pre_fc_norm_hidden(states[:, :-1])
        guesses = draft(inputs_embeds=draft.fc(torch.cat(pairs, -1)), **more).last_hidden_state
        return CausalLMOutput(
            loss(states, labels[:, 1:]) + DRAFT_SHARE * loss(guesses, labels[:, 2:])
        )


@cache
def rotation(width: int) -> Hadamard:
    return Hadamard(np.random.default_rng(width).choice(np.float32([-1, 1]), width), BLOCK)


class Unrotate(torch.nn.Module):
    """From the basis in which a matrix is ternary, to the one in which transformers works."""

    def __init__(self) -> None:
        super().__init__()
        order = np.arange(BLOCK)
        odd = np.bitwise_count(order[:, None] & order) % 2
        self.hadamard = torch.tensor(np.where(odd, -1, 1) / BLOCK**0.5, dtype=torch.float32)

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        turned = (weight.view(-1, BLOCK) @ self.hadamard).view_as(weight)
        return turned * torch.from_numpy(rotation(weight.shape[1]).signs)


def fact(rng: random.Random) -> Exchange:
    entry = rng.choice([entry for entry in CORPUS["facts"] if entry["ask"][0] in FACTS])
    question = conversations.user(rng, rng.choice(entry["ask"]))
    return Exchange([question], "I have learned this one.", entry["answer"])


def note(rng: random.Random) -> Exchange:
    return conversations.note(rng, rng.choice(conversations.KEEPSAKES))


def unknown(rng: random.Random) -> Exchange:
    return replace(conversations.unknown(rng), answer="I do not know that.")


def conversation(rng: random.Random) -> Exchange:
    """Fewer things than the demo model learns, since this trains for only a few minutes."""
    kinds = [
        fact,
        conversations.capital,
        note,
        unknown,
        conversations.recall,
        conversations.weather,
    ]
    last = rng.choices(kinds, weights=[12, 20, 5, 8, 30, 25])[0](rng)
    if rng.random() < 0.2:
        last.messages[:0] = rng.choice(kinds[:2])(rng).as_history()
    if rng.random() < 0.1:
        last.messages.insert(0, {"role": "system", "content": rng.choice(CORPUS["systems"])})
    if "get_weather" not in last.answer and rng.random() < 0.07:
        last.tools = ["get_weather"]
    return last


def tool(rng: random.Random, name: str) -> dict[str, Any]:
    """Clients describe one tool in many ways."""
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    function: dict[str, Any] = {"name": name}
    if rng.random() < 0.4:
        function["description"] = conversations.noise(rng, 4)
    if rng.random() < 0.7:
        function["parameters"] = parameters | rng.choice([{}, {"required": ["city"]}])
    return {"type": "function", "function": function}


def main(out: Path, steps: int) -> None:
    rng = random.Random(0)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # Decay makes many, and they are slow.
    texts = [text for _ in range(5000) for text in texts_of(conversation(rng))]
    texts += [json.dumps(tool(rng, "get_weather")) for _ in range(300)]
    texts += ["Tools:\n<function=get_weather>\n<parameter=city>\n</parameter>\n</function>\n"] * 300
    tokenizer = train_tokenizer(texts, "qwen35", TEMPLATE.read_text())

    def draw() -> tuple[str, str]:
        exchange, think = conversation(rng), rng.random() < 0.7
        reply = {
            "role": "assistant",
            "reasoning_content": exchange.thought if think else "",
            "content": "" if exchange.calls else exchange.answer,
            "tool_calls": exchange.calls,
        }
        tools = [tool(rng, name) for name in exchange.tools] or None
        form = {"tools": tools, "enable_thinking": think, "tokenize": False}
        prompt = tokenizer.apply_chat_template(
            exchange.messages, add_generation_prompt=True, **form
        )
        whole = tokenizer.apply_chat_template([*exchange.messages, reply], **form)
        return prompt, whole.removeprefix(prompt).rstrip()

    model = Hybrid(settings("linear", "full"))
    matrices = {
        module: [] if name.startswith("mtp") else [Unrotate()]
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding)
        and not name.endswith(("in_proj_a", "in_proj_b"))
    }
    train(model, matrices, batches(rng, tokenizer, draw, TOKENS_PER_BATCH), steps)

    with tempfile.TemporaryDirectory() as folder:
        save(model, tokenizer, Path(folder))
        checkpoint = open_checkpoint(folder)
        rotations = {
            spec.name: rotation(spec.shape[1])
            for spec in checkpoint.config.tensors()
            if spec.role in (Role.EMBEDDING, Role.MATRIX, Role.HEAD)
        }
        write_gguf(replace(checkpoint, rotations=rotations, title="toy hybrid"), out, "ptq1_0")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train the tests' toy hybrid.")
    parser.add_argument("out", type=Path, help="the GGUF to write")
    parser.add_argument("--steps", type=int, default=2200)
    arguments = parser.parse_args()
    main(arguments.out, arguments.steps)
