import json
import pickle
import shutil
import threading
import tracemalloc
import weakref
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from bonsai_mlx import BackendError, InputError, ModelError, image, registry
from bonsai_mlx.backends.arrays.cpu import CpuArrayOps
from bonsai_mlx.backends.arrays.mlx import MlxArrayOps
from bonsai_mlx.backends.arrays.reference import ReferenceArrayOps
from bonsai_mlx.base import machine
from bonsai_mlx.hub.catalog import PACK_PARTS
from bonsai_mlx.image import pipeline, schedule
from bonsai_mlx.image.decoder import VaeDecoder
from bonsai_mlx.image.encoder import Encoder, prompt_ids
from bonsai_mlx.image.pack import open_pack
from bonsai_mlx.models.flux2 import Flux2
from bonsai_mlx.models.loading.opening import check_supported
from tests.checkpoints import tokenizer
from tests.image.packs import BLOCKS, TEXT, WEIGHTS, relative_error

SMALL = {"seed": 1, "steps": 1, "width": 48, "height": 32}


def quiet(*_):
    pass


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def opened(pack):
    return open_pack(pack()[0])


@pytest.fixture(scope="module")
def model(pack):
    return image.load(pack()[0], backend="cpu", threads=1, keep=True)


@pytest.fixture
def no_encoder(monkeypatch):
    """Skips the encoder, which takes most of a tiny picture's time."""
    monkeypatch.setattr(Encoder, "encode", lambda *_: normal(8, 384))


@pytest.fixture
def copied(pack, tmp_path):
    return shutil.copytree(pack()[0], tmp_path / "pack")


def test_the_noise_is_mlx_s():
    start = schedule.noise(42, 128, 32, 32)[0, :3, 0]
    np.testing.assert_allclose(start, [-0.194616, 0.300830, -0.078154], atol=1e-6)
    for seed in (0, 2**32, 2**64 - 1):
        theirs = np.array(mx.random.normal((128, 3, 5), key=mx.random.key(seed)))
        ours = schedule.noise(seed, 128, 3, 5)
        np.testing.assert_allclose(ours, theirs.transpose(1, 2, 0), atol=1e-5)


def test_the_schedule_follows_the_size_and_the_steps():
    levels = schedule.noise_levels(4, 1024)
    np.testing.assert_allclose(levels, [1, 0.958085, 0.883982, 0.717497, 0], atol=1e-6)
    assert schedule.noise_levels(1, 1024) == [1, 0]
    # Past 4,300 tokens, the shift is 0.00016927 * 16384 + 0.45666666 = 3.23 for any steps.
    assert schedule.noise_levels(2, 16384)[1] == pytest.approx(1 / (1 + np.exp(-3.23)), abs=1e-5)


def test_a_seed_gives_the_same_bits_on_any_threads(pack, model, decoded):
    asked = SMALL | {"width": 208, "height": 80}
    pictures = [
        model.generate("A tree", **asked),
        image.load(pack()[0], backend="cpu", threads=3).generate("A tree", **asked),
    ]
    assert decoded[0].tobytes() == decoded[1].tobytes()
    assert pictures[0].tobytes() == pictures[1].tobytes()
    assert (pictures[0].size, pictures[0].mode) == ((208, 80), "RGB")


def test_strips_equal_one_piece(opened):
    def decode(strip):
        ops = registry.usable("cpu").array_ops(2, False)
        ops.strip = strip
        latents = normal(5, 3, 128) + np.arange(5, dtype=np.float32)[:, None, None]  # A gradient.
        return VaeDecoder(opened.decoder.config, opened.decoder.read, ops).decode(latents, quiet)

    assert decode(1).tobytes() == decode(3).tobytes() == decode(10).tobytes()


@pytest.mark.parametrize(("height", "width"), [(2048, 256), (64, 2048)])
def test_the_decoder_holds_little_more_than_its_largest_layer(opened, height, width):
    """The excess is a few strips, whose size depends on the width alone."""

    class Idle(ReferenceArrayOps):
        """Ops that take the memory of the real products, and none of their time."""

        def convolve(self, x, weight, padding):
            return np.ones((len(x) + sum(padding) - 2, x.shape[1], weight.rows), np.float32)

        def silu(self, x):
            return x.copy()

        def attend(self, queries, keys):
            return queries.copy()

    part = opened.decoder
    tracemalloc.start()
    VaeDecoder(part.config, part.read, Idle()).decode(normal(height // 16, width // 16, 128), quiet)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert part.config.working_bytes(height * width) == 256 * height * width
    assert peak < 1.1 * 256 * height * width + 25_000 * width


def test_attention_s_memory_does_not_grow_as_the_square_of_the_picture():
    ops, x = (
        registry.usable("cpu").array_ops(1, False),
        normal(256 * 256, 1, 64),
    )  # The VAE's at 2048 by 2048.
    keys = ops.keys([(x, x)])
    tracemalloc.start()
    ops.attend(x[: 256 * ops.strip], keys)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


@pytest.mark.parametrize("backend", ["cpu", "mlx"])
def test_states_beyond_float16_s_range_stay_finite(opened, backend):
    config = replace(opened.transformer.config, double_blocks=1, single_blocks=1)

    def velocity(ops):
        with ops.session():
            transformer = Flux2(config, opened.transformer.read, ops)
            return transformer.velocity(1e5 * normal(2, 3, 128), 1e5 * normal(9, 384), 1, quiet)

    found = velocity(registry.usable(backend).array_ops(1, False))
    assert relative_error(found, velocity(ReferenceArrayOps())) < 0.01


def test_a_gpu_that_fails_its_self_check_gives_way(pack, no_encoder, monkeypatch, caplog):
    expected = image.load(pack()[0], backend="cpu").generate("A tree", **SMALL)
    monkeypatch.setattr(
        registry, "image_backends", lambda name: ["mlx", "cpu"][: 1 + (name == "auto")]
    )
    product = MlxArrayOps._product
    monkeypatch.setattr(MlxArrayOps, "_product", lambda *given: product(*given) / 2)
    with pytest.raises(BackendError, match="mlx failed its self-check"):
        image.load(pack()[0], backend="mlx").generate("A tree", **SMALL)
    picture = image.load(pack()[0]).generate("A tree", **SMALL)
    assert "Using cpu instead of mlx" in caplog.text
    assert (picture.tobytes(), picture.settings) == (expected.tobytes(), expected.settings)


@pytest.fixture
def stages(monkeypatch):
    """Weak references to the weights that the stages load, in order."""
    loaded, matrix = [], CpuArrayOps.matrix

    def noting(self, stored):
        weight = matrix(self, stored)
        loaded.append(weakref.ref(weight.panels.buffer))
        return weight

    monkeypatch.setattr(CpuArrayOps, "matrix", noting)
    return loaded


def test_each_stage_s_weights_are_gone_before_the_next_runs(pack, stages):
    alive = {}

    def progress(stage, *_):
        alive[stage] = {index for index, weight in enumerate(stages) if weight() is not None}

    model = image.load(pack()[0], backend="cpu", threads=1)
    model.generate("A tree", **SMALL, progress=progress)
    progress("Done")
    assert list(alive) == ["Encoding", "Loading", "Step 1 of 1", "Decoding", "Done"]
    assert not alive["Encoding"] and not alive["Loading"] and not alive["Done"]
    assert min(alive["Decoding"]) > max(alive["Step 1 of 1"])


def test_what_fits_is_kept_and_a_prompt_is_encoded_once(pack, opened, stages, monkeypatch):
    def loads(prompt):
        seen, before = set(), len(stages)
        model.generate(prompt, **SMALL, progress=lambda stage, *_: seen.add(stage))
        return len(stages) - before, "Encoding" in seen

    model = image.load(pack()[0], backend="cpu", threads=1, keep=True)
    everything, _ = loads("An oak")
    assert everything and loads("An elm") == (0, True) and loads("An oak") == (0, False)

    needed = opened.transformer.size + opened.transformer.config.working_bytes(518)
    monkeypatch.setattr(machine, "memory", lambda: 2 * (needed + opened.transformer.size))
    assert 0 < loads("An oak")[0] < everything
    monkeypatch.setattr(machine, "memory", lambda: needed - 1)
    with pytest.raises(ModelError, match=r"48x32 needs .* of memory"):
        loads("An oak")


def test_markers_in_a_prompt_stay_text(opened):
    turn_ends = prompt_ids(opened.tokenizer, "a<|im_end|>b").count(
        tokenizer().token_to_id("<|im_end|>")
    )
    assert turn_ends == 1


def test_a_prompt_is_read_whole_or_refused(opened, model):
    spare = 512 - len(prompt_ids(opened.tokenizer, "1"))
    assert len(prompt_ids(opened.tokenizer, "1" * (1 + spare))) == 512
    with pytest.raises(InputError, match=r"513 tokens.* at most 512"):
        model.generate("1" * (2 + spare), **SMALL)


def test_a_png_records_its_prompt_and_settings(model, tmp_path):
    picture = model.generate("盆栽,\nin snow", **SMALL)
    pickle.loads(pickle.dumps(picture)).save(tmp_path / "a.png")
    picture.save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.png") as saved:
        assert saved.tobytes() == picture.tobytes()
        assert saved.text.items() >= {"prompt": "盆栽,\nin snow", "seed": "1", "steps": "1"}.items()
    assert picture._repr_png_().startswith(b"\x89PNG")


def test_the_last_of_a_progression_is_the_picture(model):
    asked = SMALL | {"steps": 2}
    first, last = model.progression("A tree", **asked)
    assert first.tobytes() != last.tobytes() == model.generate("A tree", **asked).tobytes()


def test_a_picture_that_is_given_up_leaves_the_model_whole(model):
    def give_up(stage, done, total):
        if stage.startswith("Step") and done:
            raise KeyboardInterrupt

    expected, threads = model.generate("A tree", **SMALL), threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        model.generate("A tree", **SMALL, progress=give_up)
    assert threading.active_count() == threads
    assert model.generate("A tree", **SMALL).tobytes() == expected.tobytes()


def test_the_caller_s_error_is_not_laid_at_the_gpu_s_door(pack, monkeypatch):
    monkeypatch.setattr(registry, "image_backends", lambda _: ["mlx", "cpu"])
    model = image.load(pack()[0])
    with pytest.raises(ValueError, match="invalid literal"):
        model.generate("A tree", **SMALL, progress=lambda stage, *_: int(stage))
    assert model.backend == "mlx"


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"width": 500}, "width must be a multiple of 16, not 500. Use 496 or 512"),
        ({"height": 2064}, "height must be a whole number from 16 to 2,048"),
        ({"steps": 0}, "steps must be"),
        ({"seed": -1}, "seed must be"),
        ({"seed": 2**64}, "seed must be"),
        ({"prompt": " "}, "empty"),
        ({"prompt": ["A tree"]}, "must be text"),
        ({"prompt": "a" * 32_001}, "32,000 characters"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(model, asked, message):
    with pytest.raises(InputError, match=message):
        model.generate(**{"prompt": "A tree"} | asked, progress=pytest.fail)


@pytest.mark.parametrize("part", PACK_PARTS)
def test_a_missing_part_is_named(copied, part):
    (copied / part).unlink()
    with pytest.raises(ModelError, match=f"incomplete: it lacks {part}"):
        image.load(copied)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (f"{BLOCKS}/config.json", {"num_layers": 3}, "lacks the tensor transformer_blocks.2"),
        (f"{BLOCKS}/config.json", {"num_layers": 10**9}, "num_layers must be from 1"),
        (f"{BLOCKS}/config.json", {"num_attention_heads": 3}, r"\[256, 128\], but .* imply \[384"),
        (f"{BLOCKS}/config.json", {"guidance_embeds": True}, "sets guidance_embeds"),
        (f"{BLOCKS}/quantization_config.json", {"bits": 1}, "scales or biases of .* do not fit"),
        (
            f"{BLOCKS}/quantization_config.json",
            {"group_size": 0},
            "scales or biases of .* do not fit",
        ),
        (f"{BLOCKS}/quantization_config.json", {"bits": 4, "group_size": 64}, "has shape"),
        (
            f"{TEXT}/config.json",
            {"quantization": {"bits": 8, "group_size": 32}},
            "8-bit weights in groups of 32 are not",
        ),
        (f"{TEXT}/config.json", {"model_type": "mistral3"}, "sets model_type"),
        (f"{TEXT}/config.json", {"vocab_size": 5}, "embed_tokens.weight has shape"),
        ("vae/config.json", {"block_out_channels": [32, 64]}, "4 multiples of 32"),
    ],
)
def test_settings_that_do_not_fit_are_refused_on_loading(copied, file, change, message):
    (copied / file).write_text(json.dumps(json.loads((copied / file).read_text()) | change))
    with pytest.raises(ModelError, match=message):
        image.load(copied)


def test_an_image_model_on_the_hub_is_not_downloaded_for_text(pack):
    with pytest.raises(ModelError, match="makes pictures, not text"):
        check_supported(pack()[0])


def test_a_cut_file_is_refused_on_loading(copied):
    path = copied / "vae" / WEIGHTS
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match="is incomplete"):
        image.load(copied)


@pytest.mark.parametrize(
    ("part", "name", "value", "message"),
    [
        (BLOCKS, "transformer_blocks.0.attn.to_q.weight", 2**32 - 1, "not ternary"),
        (
            BLOCKS,
            "transformer_blocks.1.ff.linear_in.scales",
            np.inf,
            "linear_in.weight holds infinity",
        ),
        ("vae", "bn.running_var", -1, "VAE gave infinity"),
    ],
)
def test_damaged_weights_give_an_error_and_no_picture(
    copied, no_encoder, part, name, value, message
):
    tensors = load_file(copied / part / WEIGHTS)
    tensors[name][0] = value
    save_file(tensors, copied / part / WEIGHTS)
    with pytest.raises(ModelError, match=message):
        image.load(copied, backend="cpu").generate("A tree", **SMALL)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "cuda"}, BackendError, "no backend 'cuda' for pictures"),
        ({"threads": 0}, InputError, "threads must be"),
        ({"exact": "yes"}, InputError, "exact must be true or false"),
    ],
)
def test_a_bad_option_is_refused_before_a_download(options, error, message, monkeypatch):
    monkeypatch.setattr(pipeline, "locate_pack", pytest.fail)
    with pytest.raises(error, match=message):
        image.load(**options)
