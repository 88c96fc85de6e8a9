"""The mmproj file that `convert` writes beside a model, read back by the `gguf` package."""

import gguf
import numpy as np
import pytest

from bonsai_mlx import BonsaiError
from bonsai_mlx.convert import convert
from bonsai_mlx.models.loading.opening import open_checkpoint
from bonsai_mlx.models.loading.vision import open_vision
from tests.cli.inline import call
from tests.towers import CONFIG, weights, write_folder, write_mmproj

DOWN, MMPROJ = "v.blk.0.ffn_down.weight", "out-mmproj-Q8_0.gguf"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("source"))


def tensors_in(path):
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: (t.tensor_type.name, t.shape.tolist(), t.data.tobytes()) for t in tensors}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_tower_is_written_as_llama_cpp_s_tools_would_and_is_found_again(source, tmp_path):
    out, expected = tmp_path / "out.gguf", write_mmproj(tmp_path / "eyes.gguf", layout="Q8_0")
    assert str(tmp_path / MMPROJ) in call("convert", source, out, "--quant", "pq2_0").stdout
    assert tensors_in(tmp_path / MMPROJ) == tensors_in(expected)
    ours, theirs = (gguf.GGUFReader(path).fields for path in (tmp_path / MMPROJ, expected))
    for key in (key for key in theirs if not key.startswith("GGUF.")):
        assert ours[key].contents() == theirs[key].contents()
    tower = open_vision(out, open_checkpoint(out), None)
    assert (tower.path.name, tower.config) == (MMPROJ, CONFIG)

    again = convert(out, tmp_path / "again.gguf", "q2_0")
    assert tensors_in(again.mmproj) == tensors_in(expected)


def test_a_matrix_too_large_for_halves_stays_in_float32(tmp_path):
    tensors = weights()
    tensors[DOWN][0, 0] = 1e5
    report = convert(write_folder(tmp_path / "source", tensors), tmp_path / "out.gguf", "pq2_0")
    assert tensors_in(report.mmproj)[DOWN] == ("F32", [80, 64], tensors[DOWN].tobytes())


def test_an_existing_mmproj_is_replaced_only_by_force_and_never_if_it_is_the_source(
    source, tmp_path
):
    (tmp_path / MMPROJ).write_bytes(b"mine")
    with pytest.raises(BonsaiError, match=f"{MMPROJ} already exists"):
        convert(source, tmp_path / "out.gguf", "pq2_0")
    with pytest.raises(BonsaiError, match="is not 1-bit"):
        convert(source, tmp_path / "out.gguf", "q1_0_g128", force=True)
    assert files_in(tmp_path) == {MMPROJ: b"mine"}

    convert(source, tmp_path / "out.gguf", "pq2_0", force=True)
    before = files_in(tmp_path)
    assert before[MMPROJ].startswith(b"GGUF")
    with pytest.raises(BonsaiError, match="is the source"):
        convert(tmp_path / "out.gguf", tmp_path / MMPROJ, "q2_0", force=True)
    assert files_in(tmp_path) == before


def test_a_damaged_tower_leaves_no_file(tmp_path):
    tensors = weights()
    tensors[DOWN][0, 0] = np.inf
    with pytest.raises(BonsaiError, match="infinity"):
        convert(write_folder(tmp_path / "source", tensors), tmp_path / "out.gguf", "pq2_0")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_an_unsupported_tower_is_left_out_and_a_stale_one_is_pointed_out(tmp_path, caplog):
    (tmp_path / MMPROJ).write_bytes(b"stale")
    source = write_folder(tmp_path / "source", deepstack_visual_indexes=[0])
    assert convert(source, tmp_path / "out.gguf", "pq2_0", force=True).mmproj is None
    assert "deepstack" in caplog.text and f"{MMPROJ} is not from this model" in caplog.text
    assert (tmp_path / MMPROJ).read_bytes() == b"stale"
