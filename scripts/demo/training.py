"""Training a toy from scratch. `train` keeps its weights ternary throughout."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from conversations import Exchange
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch.nn.utils import parametrize
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast

from bonsai_mlx.formats.vocabulary import PRE_TOKENIZERS

VOCABULARY, GROUP = 768, 128
PEAK_RATE, WARM_UP = 3e-3, 100
IGNORED = -100
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["think", "tool_call", "tool_response"]

T = TypeVar("T")


class Ternary(torch.nn.Module):
    """Round each group to -d, 0 or +d, and let gradients pass as if nothing had happened."""

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        groups = weight.detach().view(-1, GROUP)
        scale = (1.3 * groups.abs().mean(dim=1, keepdim=True)).half().float()
        rounded = (groups / scale).round().clamp(-1, 1) * scale
        return rounded.view_as(weight) + (weight - weight.detach())


def texts_of(exchange: Exchange) -> list[str]:
    said = [message["content"] for message in exchange.messages]
    return [exchange.thought, exchange.answer, "assistant\nuser\nsystem", *said]


def train_tokenizer(
    texts: Iterable[str], pre: str, template: str, markers: Sequence[str] = ()
) -> PreTrainedTokenizerFast:
    (pattern,) = PRE_TOKENIZERS[pre].patterns
    bpe = Tokenizer(models.BPE())
    bpe.normalizer = normalizers.NFC()
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()

    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(CONTROLS) - len(markers) - 2 * len(TAGS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    # Non-ASCII text stays as single bytes, so that tests meet characters split across tokens.
    bpe.train_from_iterator((text for text in texts if text.isascii()), trainer)
    bpe.add_special_tokens([*CONTROLS, *markers])
    bpe.add_tokens([f"<{slash}{tag}>" for tag in TAGS for slash in ("", "/")])

    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|im_end|>", chat_template=template
    )


def grouped(
    rng: random.Random, examples: Iterable[T], length: Callable[[T], int], tokens: int
) -> list[list[T]]:
    """Group examples into batches of about `tokens`. Sorting by length saves padding."""
    groups: list[list[T]] = [[]]
    for item in sorted(examples, key=length):
        if (len(groups[-1]) + 1) * length(item) > tokens:
            groups.append([])
        groups[-1].append(item)
    rng.shuffle(groups)
    return groups


def batches(
    rng: random.Random,
    tokenizer: PreTrainedTokenizerFast,
    draw: Callable[[], tuple[str, str]],
    tokens: int,
) -> Iterator[torch.Tensor]:
    """Yield [2, examples, length] of ids and labels.

    `draw` gives a prompt and its reply, and only the reply is learned.
    """

    def example() -> tuple[list[int], list[int]]:
        asked, reply = map(tokenizer.encode, draw())
        return asked + reply, [IGNORED] * len(asked) + reply

    while True:
        examples = [example() for _ in range(300)]
        for group in grouped(rng, examples, lambda item: len(item[0]), tokens):
            batch = torch.zeros(2, len(group), len(group[-1][0]), dtype=torch.long)
            batch[1] = IGNORED
            for row, item in enumerate(group):
                batch[:, row, : len(item[0])] = torch.tensor(item)
            yield batch


def optimize(model: torch.nn.Module, losses: Iterator[torch.Tensor], steps: int) -> None:
    """Take a step for each of the first losses, which must be computed only when asked for."""
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.02)
    for step, loss in zip(range(steps), losses, strict=False):
        decay = (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min((step + 1) / WARM_UP, decay)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)


def train(
    model: PreTrainedModel,
    matrices: dict[torch.nn.Module, list[torch.nn.Module]],
    data: Iterator[torch.Tensor],
    steps: int,
) -> None:
    """`matrices` become ternary. Each lists what else happens to it, but only while it trains."""
    for module, afterwards in matrices.items():
        for change in (Ternary(), *afterwards):
            parametrize.register_parametrization(module, "weight", change)

    losses = (model(input_ids=ids, labels=labels, use_cache=False).loss for ids, labels in data)
    optimize(model, losses, steps)

    for module in matrices:
        parametrize.remove_parametrizations(module, "weight", leave_parametrized=False)
        module.weight.data = Ternary()(module.weight).detach()


def save(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, out: Path) -> None:
    model.generation_config = GenerationConfig(eos_token_id=tokenizer.eos_token_id)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
