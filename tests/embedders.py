"""Small random embedding models, laid out as Qwen3-Embedding is published."""

import json

import gguf
from tokenizers import Tokenizer, processors

from tests import checkpoints

END = "<|endoftext|>"
MODULES = ["Transformer", "Pooling", "Normalize"]
LAST = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}


def write_embedder(folder, family="dense", pooling=LAST, modules=MODULES, tied=True):
    """Its tensors lack `model.` and a head, and its tokenizer closes a text with another token
    than the one that it calls its end."""
    weights = checkpoints.random_weights(family, checkpoints.CONFIG)
    bare = {name.removeprefix("model."): value for name, value in weights.items()}
    checkpoints.write_folder(folder, weights=bare, tie_word_embeddings=tied)
    bpe = Tokenizer.from_file(str(folder / "tokenizer.json"))
    closing = processors.TemplateProcessing(
        single=f"$A {END}", special_tokens=[(END, bpe.token_to_id(END))]
    )
    bpe.post_processor = processors.Sequence([processors.ByteLevel(), closing])
    bpe.save(str(folder / "tokenizer.json"))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    listed = [{"type": f"sentence_transformers.models.{name}"} for name in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


def write_embedder_gguf(path, pooling):
    """As llama.cpp converts it."""

    def edit(writer):
        writer.add_pooling_type(gguf.PoolingType[pooling])
        writer.add_eos_token_id(checkpoints.tokenizer().token_to_id(END))
        writer.add_add_eos_token(True)

    return checkpoints.write_gguf(path, checkpoints.TERNARY, "q2_0", edit=edit)
