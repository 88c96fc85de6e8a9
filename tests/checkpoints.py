"""Small random models, written with other people's libraries and none of our code."""

import json
from functools import cache
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

ROOT = Path(__file__).parents[1]
PROSE = (Path(__file__).parent / "prose.txt").read_text()
TEMPLATE = (ROOT / "scripts/demo/template.jinja").read_text()
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}

# Awkward on purpose: an odd vocabulary, a last run of 128 columns, heads * head_dim != hidden.
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 333,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "rope_scaling": YARN,
    "tie_word_embeddings": True,
}
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
GGUF_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 8)


@cache
def tokenizer():
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    bpe = Tokenizer(models.BPE())
    bpe.normalizer, bpe.decoder = normalizers.NFC(), decoders.ByteLevel()
    split = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([split, bytewise])
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=bytewise.alphabet())
    bpe.train_from_iterator([PROSE], trainer)
    bpe.add_special_tokens(CONTROLS)
    bpe.add_tokens(TAGS)
    return bpe


def random_weights(family, config, seed=0):
    """`family` is binary, ternary or dense. Every value is exact in float16 and in bfloat16."""
    rng = np.random.default_rng(seed)

    def coarse(values):
        return values.astype(ml_dtypes.bfloat16).astype(np.float16).astype(np.float32)

    def matrix(rows, columns):
        if family == "dense":
            return coarse(rng.normal(size=(rows, columns)) / np.sqrt(columns))
        signs = rng.choice([-1, 1] if family == "binary" else [-1, 0, 1], (rows, columns))
        scales = rng.uniform(0.5, 1.5, (rows, columns // 128)) / np.sqrt(columns)
        scales[rng.random(scales.shape) < 0.01] = 0
        return coarse(signs * scales.repeat(128, axis=1))

    def gain(size):
        return coarse(rng.uniform(0.5, 1.5, size))

    hidden, wide, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    weights = {
        "model.embed_tokens": matrix(config["vocab_size"], hidden),
        "model.norm": gain(hidden),
    }
    if not config["tie_word_embeddings"]:
        weights["lm_head"] = matrix(config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": gain(hidden),
            "post_attention_layernorm": gain(hidden),
            "self_attn.q_proj": matrix(queries, hidden),
            "self_attn.k_proj": matrix(keys, hidden),
            "self_attn.v_proj": matrix(keys, hidden),
            "self_attn.o_proj": matrix(hidden, queries),
            "mlp.gate_proj": matrix(wide, hidden),
            "mlp.up_proj": matrix(wide, hidden),
            "mlp.down_proj": matrix(hidden, wide),
        }
        if config["model_type"] == "qwen3":
            layer |= {"self_attn.q_norm": gain(size), "self_attn.k_norm": gain(size)}
        weights |= {f"model.layers.{index}.{name}": value for name, value in layer.items()}
    return {f"{name}.weight": value for name, value in weights.items()}


EMBEDDING = "model.embed_tokens.weight"
UP, UP_NAME = "model.layers.1.mlp.up_proj.weight", "blk.1.ffn_up"  # One matrix, by both names.
TERNARY = random_weights("ternary", CONFIG)


def write_side_files(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer().save(str(folder / "tokenizer.json"))


def write_folder(folder, family="ternary", *, weights=None, dtype="f16", shards=1, **changes):
    config = CONFIG | changes
    write_side_files(folder, config)
    weights = weights or random_weights(family, config)
    weights = {name: value.astype(DTYPES[dtype]) for name, value in weights.items()}
    if shards == 1:
        save_file(weights, folder / "model.safetensors")
        return folder
    places = {name: f"part-{n % shards}.safetensors" for n, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({n: w for n, w in weights.items() if places[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def write_extreme(folder, gain):
    """By `gain`: vanishing groups, subnormal halves in the cache, or values to clamp there."""
    weights = random_weights("ternary", CONFIG)
    weights["model.layers.0.input_layernorm.weight"] *= gain
    weights["model.layers.1.self_attn.q_norm.weight"] *= 50
    weights["model.layers.1.post_attention_layernorm.weight"] *= 100
    return write_folder(folder, weights=weights, dtype="f32")


def low_bit_codes(matrix, bits, group=128):
    """Return code bytes [rows, groups, bytes] and float16 scales [rows, groups]."""
    groups = matrix.reshape(len(matrix), -1, group)
    scales = np.abs(groups).max(axis=-1).astype("<f2")
    codes = (groups > 0) if bits == 1 else np.sign(groups) + 1
    per_byte = codes.astype(np.uint8).reshape(*scales.shape, -1, 8 // bits)
    return (per_byte << np.arange(0, 8, bits)).sum(axis=-1).astype(np.uint8), scales


# Name: (type id, bits, group, whether the scale comes last).
LAYOUTS = {
    "q1_0": (41, 1, 128, False),
    "q2_0": (42, 2, 64, False),
    "q2_0_legacy": (42, 2, 128, False),
    "tq2_0_g128": (42, 2, 128, True),
    "pq2_0": (142, 2, 128, False),
}


def blocks(matrix, layout):
    """Return a matrix's GGUF type id and bytes."""
    if layout not in LAYOUTS:
        kind = gguf.GGMLQuantizationType[layout.upper()]
        return int(kind), gguf.quantize(matrix, kind).view(np.uint8)
    type_id, bits, group, scale_last = LAYOUTS[layout]
    codes, scales = low_bit_codes(matrix, bits, group)
    parts = [scales[..., None].view(np.uint8), codes]
    return type_id, np.concatenate(parts[::-1] if scale_last else parts, axis=-1)


def add_vocabulary(writer):
    tokens = [tokenizer().id_to_token(n) for n in range(tokenizer().get_vocab_size())]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if t in CONTROLS else 4 if t in TAGS else 1 for t in tokens])
    merges = json.loads(tokenizer().to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_chat_template(TEMPLATE)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(
    path, weights, layout, *, architecture="qwen3", edit=None, order="LITTLE", split=None, **changes
):
    """`edit` may change the writer before it writes. `split` has its keywords for making shards."""
    config = CONFIG | changes
    writer = gguf.GGUFWriter(path, architecture, endianess=gguf.GGUFEndian[order], **split or {})
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if yarn := config["rope_scaling"]:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(yarn["factor"])
        writer.add_rope_scaling_orig_ctx_len(yarn["original_max_position_embeddings"])

    add_vocabulary(writer)
    for name, value in weights.items():
        name = GGUF_NAMES.get_name(name, try_suffixes=[".weight"])
        if value.ndim == 1:
            writer.add_tensor(name, value)
        else:
            type_id, data = blocks(value, layout)
            writer.add_tensor(name, data.view(np.int8), raw_shape=value.shape, raw_dtype=type_id)
    if edit:
        edit(writer)
    finish(writer)
    return path
