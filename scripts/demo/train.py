"""Train the demo model from scratch, with ternary weights throughout.

pip install . torch transformers
python scripts/demo/train.py demo
bonsai-mlx convert ./demo bonsai_mlx/demo.gguf --quant tq2_0_g128 --force
"""

import argparse
import math
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from conversations import conversation
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch.nn.utils import parametrize
from transformers import GenerationConfig, PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from bonsai_mlx.formats.vocabulary import PRE_TOKENIZERS

VOCABULARY, GROUP = 768, 128
TOKENS_PER_BATCH, PEAK_RATE, WARM_UP = 1536, 3e-3, 100
IGNORED = -100
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["think", "tool_call", "tool_response"]


class Ternary(torch.nn.Module):
    """Round each group to -d, 0 or +d, and let gradients pass as if nothing had happened."""

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        groups = weight.detach().view(-1, GROUP)
        scale = (1.3 * groups.abs().mean(dim=1, keepdim=True)).half().float()
        rounded = (groups / scale).round().clamp(-1, 1) * scale
        return rounded.view_as(weight) + (weight - weight.detach())


def train_tokenizer(rng: random.Random) -> PreTrainedTokenizerFast:
    (pattern,) = PRE_TOKENIZERS["qwen2"].patterns
    bpe = Tokenizer(models.BPE())
    bpe.normalizer = normalizers.NFC()
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()

    texts = []
    for exchange in (conversation(rng) for _ in range(5000)):
        texts += [exchange.thought, exchange.answer, "assistant\nuser\nsystem"]
        texts += [message["content"] for message in exchange.messages]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(CONTROLS) - 2 * len(TAGS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    # Non-ASCII text stays as single bytes, so that tests meet characters split across tokens.
    bpe.train_from_iterator((text for text in texts if text.isascii()), trainer)
    bpe.add_special_tokens(CONTROLS)
    bpe.add_tokens([f"<{slash}{tag}>" for tag in TAGS for slash in ("", "/")])

    template = Path(__file__).with_name("template.jinja").read_text()
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|im_end|>", chat_template=template
    )


def example(rng: random.Random, tokenizer: PreTrainedTokenizerFast) -> tuple[list[int], list[int]]:
    """Return a conversation's ids, and its labels: only the last reply is learned."""
    exchange, think = conversation(rng), rng.random() < 0.25
    prompt = tokenizer.apply_chat_template(
        exchange.messages,
        tools=[{"name": name} for name in exchange.tools] or None,
        enable_thinking=think,
        add_generation_prompt=True,
        tokenize=False,
    )
    thought = f"<think>\n{exchange.thought}\n</think>\n\n" if think else ""
    asked, reply = (
        tokenizer.encode(prompt),
        tokenizer.encode(f"{thought}{exchange.answer}<|im_end|>"),
    )
    return asked + reply, [IGNORED] * len(asked) + reply


def batches(rng: random.Random, tokenizer: PreTrainedTokenizerFast) -> Iterator[torch.Tensor]:
    """Yield [2, examples, length] of ids and labels. Sorting by length saves padding."""
    while True:
        groups: list[list[tuple[list[int], list[int]]]] = [[]]
        for item in sorted((example(rng, tokenizer) for _ in range(300)), key=lambda e: len(e[0])):
            if (len(groups[-1]) + 1) * len(item[0]) > TOKENS_PER_BATCH:
                groups.append([])
            groups[-1].append(item)
        rng.shuffle(groups)
        for group in groups:
            batch = torch.zeros(2, len(group), len(group[-1][0]), dtype=torch.long)
            batch[1] = IGNORED
            for row, item in enumerate(group):
                batch[:, row, : len(item[0])] = torch.tensor(item)
            yield batch


def train(out: Path, steps: int) -> None:
    rng = random.Random(0)
    torch.manual_seed(0)
    tokenizer = train_tokenizer(rng)
    model = Qwen3ForCausalLM(
        Qwen3Config(
            vocab_size=len(tokenizer),
            hidden_size=128,
            intermediate_size=384,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=64,
            max_position_embeddings=4096,
            rope_parameters={"rope_type": "default", "rope_theta": 1e4},
            tie_word_embeddings=False,
            eos_token_id=tokenizer.eos_token_id,
            initializer_range=0.04,
        )
    )
    matrices = [m for m in model.modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding)]
    for module in matrices:
        parametrize.register_parametrization(module, "weight", Ternary())

    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.02)
    for step, (ids, labels) in zip(range(steps), batches(rng, tokenizer), strict=False):
        decay = (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min((step + 1) / WARM_UP, decay)
        loss = model(input_ids=ids, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    for module in matrices:
        parametrize.remove_parametrizations(module, "weight")
    model.generation_config = GenerationConfig(eos_token_id=tokenizer.eos_token_id)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train the demo model.")
    parser.add_argument("out", type=Path, help="folder for the checkpoint")
    parser.add_argument("--steps", type=int, default=6000)
    arguments = parser.parse_args()
    train(arguments.out, arguments.steps)
