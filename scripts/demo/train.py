"""Train the demo model.

pip install . torch transformers
python scripts/demo/train.py demo
bonsai-mlx convert ./demo bonsai_mlx/demo.gguf --quant tq2_0_g128 --force
"""

import argparse
import random
from pathlib import Path

import torch
from conversations import conversation
from training import batches, save, texts_of, train, train_tokenizer
from transformers import Qwen3Config, Qwen3ForCausalLM

TOKENS_PER_BATCH = 1536


def main(out: Path, steps: int) -> None:
    rng = random.Random(0)
    torch.manual_seed(0)
    texts = [text for _ in range(5000) for text in texts_of(conversation(rng))]
    tokenizer = train_tokenizer(
        texts, "qwen2", Path(__file__).with_name("template.jinja").read_text()
    )

    def draw() -> tuple[str, str]:
        exchange, think = conversation(rng), rng.random() < 0.25
        prompt = tokenizer.apply_chat_template(
            exchange.messages,
            tools=[{"name": name} for name in exchange.tools] or None,
            enable_thinking=think,
            add_generation_prompt=True,
            tokenize=False,
        )
        thought = f"<think>\n{exchange.thought}\n</think>\n\n" if think else ""
        return prompt, f"{thought}{exchange.answer}<|im_end|>"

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
    data = batches(rng, tokenizer, draw, TOKENS_PER_BATCH)
    train(model, {module: [] for module in matrices}, data, steps)
    save(model, tokenizer, out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train the demo model.")
    parser.add_argument("out", type=Path, help="folder for the checkpoint")
    parser.add_argument("--steps", type=int, default=6000)
    arguments = parser.parse_args()
    main(arguments.out, arguments.steps)
