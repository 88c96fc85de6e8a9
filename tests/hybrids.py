"""One small Qwen3.5 as a GGUF, an MLX pack and a Hugging Face folder, by none of our code."""

import json
from dataclasses import dataclass
from functools import cached_property

import gguf
import mlx.core as mx
import numpy as np
from safetensors.numpy import save_file

from tests import checkpoints

KEYS, VALUES, HEAD, VOCABULARY = 2, 6, 128, 333  # Three to each, so that no order undoes itself.
GATES = ("in_proj_a.weight", "in_proj_b.weight")
EMBEDDING = "model.embed_tokens.weight"
_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, 3)
_DRAFT_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def gguf_name(name):
    if own := _DRAFT_NAMES.get(name.removeprefix("mtp.").removesuffix(".weight")):
        return f"blk.2.nextn.{own}.weight"
    name = name.replace("mtp.layers.0", "model.layers.2").replace("dt_bias", "dt_proj.bias")
    found = _NAMES.get_name(name, try_suffixes=[".weight", ".bias"])
    return found.replace("ffn_norm", "post_attention_norm")


def ptq1_0(matrix):
    """Each byte is worked out from the places of its five weights."""
    groups = matrix.reshape(len(matrix), -1, 128)
    digits, columns = np.sign(groups).astype(int) + 1, []
    for first, width, count in ((0, 16, 5), (80, 8, 5), (120, 2, 4)):
        for j in range(width):
            number = sum(digits[..., first + width * n + j] * 3 ** (4 - n) for n in range(count))
            columns.append(-(-256 * number // 243))
    scales = np.abs(groups).max(axis=-1, keepdims=True).astype("<f2").view(np.uint8)
    return np.concatenate([np.stack(columns, -1).astype(np.uint8), scales], axis=-1)


def dealt(array, axis=0, skip=0):
    """Value heads in a GGUF's order: the first of each key head, then the second, and so on."""
    array = np.moveaxis(array, axis, 0)
    heads = array[skip:].reshape(KEYS, VALUES // KEYS, -1).swapaxes(0, 1)
    whole = np.concatenate([array[:skip], heads.reshape(array[skip:].shape)])
    return np.ascontiguousarray(np.moveaxis(whole, 0, axis))


@dataclass(frozen=True)
class Hybrid:
    """A DeltaNet layer and an attention layer. `block` rotates it."""

    block: int | None = None
    tied: bool = True
    draft: bool = False
    binary: bool = False
    packed_gates: bool = False
    hidden: int = 128
    feed_forward: int = 256
    heads: int = 1
    head_dim: int = 128

    @cached_property
    def weights(self):
        """By Hugging Face's names, but with whole gains, and with matrices still rotated."""
        rng, hidden, wide = np.random.default_rng(0), self.hidden, self.feed_forward
        channels, queries = (2 * KEYS + VALUES) * HEAD, self.heads * self.head_dim

        def coarse(values):  # Exact in every float type, and after taking one away.
            return np.float32(np.round(values * 64) / 64)

        def matrix(rows, columns):
            signs = rng.choice(np.float32([-1, 1] if self.binary else [-1, 0, 1]), (rows, columns))
            scales = np.float16(rng.uniform(0.5, 1.5, (rows, columns // 128)) / columns**0.5)
            return signs * scales.repeat(128, axis=1)

        def gain(size):
            return coarse(rng.uniform(0.5, 1.5, size))

        def gate():
            dense = coarse(rng.normal(size=(VALUES, hidden)).clip(-2, 2)) / 16
            return matrix(VALUES, hidden) if self.packed_gates else dense

        def layer(prefix, mixer):
            own = mixer | {
                "input_layernorm.weight": gain(hidden),
                "post_attention_layernorm.weight": gain(hidden),
                "mlp.gate_proj.weight": matrix(wide, hidden),
                "mlp.up_proj.weight": matrix(wide, hidden),
                "mlp.down_proj.weight": matrix(hidden, wide),
            }
            return {f"{prefix}.{name}": value for name, value in own.items()}

        def attention():
            return {
                "self_attn.q_proj.weight": matrix(2 * queries, hidden),
                "self_attn.k_proj.weight": matrix(self.head_dim, hidden),
                "self_attn.v_proj.weight": matrix(self.head_dim, hidden),
                "self_attn.o_proj.weight": matrix(hidden, queries),
                "self_attn.q_norm.weight": gain(self.head_dim),
                "self_attn.k_norm.weight": gain(self.head_dim),
            }

        delta_net = {
            "linear_attn.in_proj_qkv.weight": matrix(channels, hidden),
            "linear_attn.in_proj_z.weight": matrix(VALUES * HEAD, hidden),
            "linear_attn.in_proj_a.weight": gate(),
            "linear_attn.in_proj_b.weight": gate(),
            "linear_attn.conv1d.weight": coarse(rng.normal(0, 0.5, (channels, 4))),
            "linear_attn.A_log": coarse(rng.uniform(-6, 1, VALUES)),
            "linear_attn.dt_bias": coarse(rng.uniform(-2, 1, VALUES)),
            "linear_attn.norm.weight": gain(HEAD),
            "linear_attn.out_proj.weight": matrix(hidden, VALUES * HEAD),
        }
        weights = {EMBEDDING: matrix(VOCABULARY, hidden), "model.norm.weight": gain(hidden)}
        weights |= layer("model.layers.0", delta_net) | layer("model.layers.1", attention())
        if not self.tied:
            weights["lm_head.weight"] = matrix(VOCABULARY, hidden)
        if self.draft:
            weights |= layer("mtp.layers.0", attention())
            weights |= {f"mtp.{name}.weight": gain(hidden) for name in _DRAFT_NAMES}
            weights["mtp.fc.weight"] = matrix(hidden, 2 * hidden)
        return weights

    def is_packed(self, name):
        is_matrix = self.weights[name].ndim == 2 and "conv1d" not in name
        return is_matrix and (self.packed_gates or not name.endswith(GATES))

    @cached_property
    def rotated(self):
        """Each rotated matrix's signs. One whose width the block does not divide is left plain."""
        return {
            name: np.random.default_rng(width).choice([-1, 1], width)
            for name, value in self.weights.items()
            if self.block and self.is_packed(name) and (width := value.shape[1]) % self.block == 0
            if not name.endswith(GATES) and not name.startswith("mtp.")
        }

    @property
    def settings(self):
        return {
            "model_type": "qwen3_5_text",
            "vocab_size": VOCABULARY,
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
            "hidden_size": self.hidden,
            "intermediate_size": self.feed_forward,
            "num_attention_heads": self.heads,
            "num_key_value_heads": 1,
            "head_dim": self.head_dim,
            "linear_num_key_heads": KEYS,
            "linear_num_value_heads": VALUES,
            "max_position_embeddings": 1024,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
            "partial_rotary_factor": 0.25,
            "tie_word_embeddings": self.tied,
        }

    def unrotated(self, name):
        """Sylvester's matrix of a whole block is the Kronecker product of smaller ones."""
        value = self.weights[name]
        if name not in self.rotated:
            return value
        turned = value.reshape(-1, *[2] * int(np.log2(self.block))).astype(float)
        for axis in range(1, turned.ndim):
            turned = np.moveaxis(np.moveaxis(turned, axis, -1) @ [[1, 1], [1, -1]], -1, axis)
        return np.float32(turned.reshape(value.shape) * self.rotated[name] / self.block**0.5)

    def write_folder(self, folder, prefix="model."):
        """Dense and not rotated. With another prefix, it has a vision tower."""
        tensors = {}
        for name in self.weights:
            value = self.unrotated(name)
            value = value - ("norm" in name and "linear_attn" not in name)
            tensors[name.replace("model.", prefix, 1)] = value[:, None] if "conv" in name else value
        settings = self.settings
        if prefix != "model.":
            tensors["model.visual.patch_embed.proj.weight"] = np.ones((4, 3, 2, 4, 4), np.float32)
            settings = {"model_type": "qwen3_5", "text_config": settings, "vision_config": {}}
        checkpoints.write_side_files(folder, settings)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    def write_draft_folder(self, folder, bits=None):
        """As in the 9B's pack: no prefix, and float16 or packed. Return what it stands for."""
        tensors, meant = {}, {}
        for name in (name for name in self.weights if name.startswith("mtp.")):
            key, value = name.removeprefix("mtp."), mx.array(self.weights[name], mx.float16)
            tensors[key] = value
            if bits and value.ndim == 2:
                words, *sides = mx.quantize(value, 64, bits)
                names = (key.replace("weight", part) for part in ("weight", "scales", "biases"))
                tensors |= zip(names, (words, *sides), strict=True)
                value = mx.dequantize(words, *(x.astype(mx.float32) for x in sides), 64, bits)
            meant[name] = np.array(value)
        settings = {"model_type": "qwen3_5_mtp", "text_config": self.settings}
        packing = {"quantization": {"bits": bits, "group_size": 64}} if bits else {}
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(settings | packing))
        mx.save_safetensors(str(folder / "model.safetensors"), tensors)
        return meant

    def write_pack(self, folder, *, edit=None):
        """`edit` may change the settings and the tensors before they are written."""
        bits, tensors, modules = 2 - self.binary, {}, []
        for name, value in self.weights.items():
            key = name if name.startswith("mtp.") else f"language_model.{name}"
            if not self.is_packed(name):
                tensors[key] = value[..., None] if "conv1d" in name else value
                continue
            stem, (codes, d) = key.removesuffix("weight"), checkpoints.low_bit_codes(value, bits)
            tensors[key] = codes.reshape(len(value), -1).view(np.uint32)
            tensors |= {f"{stem}scales": d * (2 // bits), f"{stem}biases": -d}
            if name in self.rotated:
                tensors[f"{stem}signs"] = np.float32(self.rotated[name])
                path = name.removesuffix(".weight")
                modules.append({"path": path, "block": self.block, "embedding": name == EMBEDDING})
        tensors["vision_tower.blocks.0.attn.qkv.weight"] = np.ones((4, 4), np.uint32)
        packing = {"quantization": {"bits": bits, "group_size": 128}}
        settings = {"model_type": "qwen3_5", "text_config": self.settings, **packing}
        if self.block:
            settings |= {"model_type": "prism_hadamard_qwen35", "schema_version": 2}
            settings["modules"] = modules
        if edit:
            edit(settings, tensors)
        checkpoints.write_side_files(folder, settings)
        save_file(tensors, folder / "model.safetensors")
        return folder

    def keys(self, grouped):
        keys = {
            "block_count": 2 + self.draft,
            "nextn_predict_layers": int(self.draft),
            "context_length": 1024,
            "embedding_length": self.hidden,
            "feed_forward_length": self.feed_forward,
            "full_attention_interval": 2,
            "attention.head_count": self.heads,
            "attention.head_count_kv": 1,
            "attention.key_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": 1e7,
            "rope.dimension_count": self.head_dim // 4,
            "ssm.conv_kernel": 4,
            "ssm.state_size": HEAD,
            "ssm.group_count": KEYS,
            "ssm.time_step_rank": VALUES,
            "ssm.inner_size": VALUES * HEAD,
        }
        signs = {len(signs): signs for signs in sorted(self.rotated.values(), key=len)}
        rotation = {
            "version": 1 + self.tied,
            "tied_output": self.tied,
            "block_size": self.block,
            "transform": "normalized-sylvester-walsh-hadamard",
            "axis": "input-last-dimension",
            "sign_mode": "explicit",
            "sign_widths": list(signs),
            "sign_values": [int(sign) for some in signs.values() for sign in some],
            "weight_names": [gguf_name(name) for name in self.rotated if name != EMBEDDING],
            "inverse_weight_names": ["token_embd.weight"],
            "gdn_v_grouped": grouped,
        }
        return {
            "general.sampling.top_k": 20,
            **{f"qwen35.{key}": value for key, value in keys.items()},
            **{f"prism.hadamard.{key}": value for key, value in rotation.items() if self.block},
        }

    def in_gguf(self, name):
        value = self.weights[name]
        match name.partition("linear_attn.")[2].removesuffix(".weight"):
            case "in_proj_qkv" | "conv1d":
                return dealt(value, skip=2 * KEYS * HEAD)
            case "in_proj_z" | "in_proj_a" | "in_proj_b" | "dt_bias":
                return dealt(value)
            case "A_log":
                return dealt(np.float32(-np.exp(value.astype(float))))
            case "out_proj" if name not in self.rotated:
                return dealt(value, axis=1)
        return value

    def write_gguf(self, path, layout, *, gates="f32", grouped=True, stacked=False, keys=(), **new):
        """`keys` change or, with None, remove keys, and `new` does so to tensors."""
        tensors, layouts = {gguf_name(name): self.in_gguf(name) for name in self.weights}, {}
        for name in self.weights:
            if self.is_packed(name) or name.endswith(GATES):
                own = "q8_0" if name.startswith("mtp.") else layout
                layouts[gguf_name(name)] = own if self.is_packed(name) else gates
        for kind, *parts in (("attn", "qkv", "gate"), ("ssm", "beta", "alpha")) if stacked else ():
            whole, names = (
                f"blk.0.{kind}_{'_'.join(parts)}.weight",
                [f"blk.0.{kind}_{part}.weight" for part in parts],
            )
            tensors[whole], layouts[whole] = (
                np.vstack([*map(tensors.pop, names)]),
                layouts[names[0]],
            )

        writer = gguf.GGUFWriter(path, "qwen35")
        checkpoints.add_vocabulary(writer)
        for key, value in (self.keys(grouped) | dict(keys)).items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, value in (tensors | new).items():
            if value is not None and name in layouts:
                own = layouts[name]
                type_id, data = (
                    (143, ptq1_0(value)) if own == "ptq1_0" else checkpoints.blocks(value, own)
                )
                writer.add_tensor(name, data.view(np.int8), value.shape, raw_dtype=type_id)
            elif value is not None:
                writer.add_tensor(name, value)
        checkpoints.finish(writer)
        return path
