"""The Vulkan device: its choice of GPU, its memory and submissions, its errors, and `auto`."""

import sys
import tomllib
from dataclasses import replace
from random import Random

import numpy as np
import pytest

import bonsai_mlx
from bonsai_mlx import BackendError, registry
from bonsai_mlx.backends import vulkan
from bonsai_mlx.backends.gpu.geometry import make_call
from bonsai_mlx.backends.gpu.tuning import calibration, timing
from bonsai_mlx.backends.gpu.tuning.choices import choices
from bonsai_mlx.backends.protocol import AvailableMemory
from bonsai_mlx.engine.loading import backend_selection
from bonsai_mlx.engine.loading.memory_budget import MemoryBudget
from bonsai_mlx.models.loading.opening import open_checkpoint
from bonsai_mlx.models.published_shapes import SHAPES
from tests.backends.vulkan.devices import CheckedDevice, compiler, driver, memory, queue, vk
from tests.checkpoints import ROOT
from tests.helpers import run

MB = 2**20
CARD = driver.Gpu(None, "Radeon RX 7600", vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, 8 << 30, ())
LARGER = replace(CARD, name="Radeon RX 7900", memory=24 << 30)
INTEGRATED = driver.Gpu(None, "Intel Xe", vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU, 32 << 30, ())
SOFTWARE = driver.Gpu(None, "llvmpipe", vk.VK_PHYSICAL_DEVICE_TYPE_CPU, 64 << 30, ())


@pytest.fixture
def device():
    return CheckedDevice()


@pytest.fixture
def submissions(monkeypatch):
    """A list that gets an entry for each submission."""
    made, submit = [], vk.vkQueueSubmit
    monkeypatch.setattr(vk, "vkQueueSubmit", lambda *arguments: made.append(submit(*arguments)))
    return made


def test_the_best_gpu_is_taken_unless_the_user_names_or_numbers_another():
    gpus = [SOFTWARE, INTEGRATED, CARD, LARGER]
    chosen = [driver.choose(gpus, wanted) for wanted in ("", "intel", "radeon", "2", "7600", "0")]
    assert chosen == [LARGER, INTEGRATED, LARGER, CARD, CARD, SOFTWARE]
    with pytest.raises(BackendError, match=r"BONSAI_VULKAN_DEVICE is 'arc'.*1 is Intel Xe"):
        driver.choose(gpus, "arc")


def test_a_gpu_that_lacks_a_feature_gives_way_to_another_gpu_but_not_to_software():
    old = replace(CARD, lacks=["shaderInt64"])
    assert driver.choose([old, INTEGRATED], "") == INTEGRATED
    with pytest.raises(BackendError, match=r"RX 7600 lacks shaderInt64\. A newer driver"):
        driver.choose([SOFTWARE, old], "")


def test_a_missing_feature_is_found_by_asking_the_driver(monkeypatch):
    monkeypatch.setitem(driver._FEATURES, "VkPhysicalDeviceFeatures", ("textureCompressionETC2",))
    with pytest.raises(BackendError, match="lacks textureCompressionETC2"):
        driver.find_gpu()


@pytest.mark.parametrize(
    ("least", "most", "can_choose", "lanes"),
    [
        (32, 64, True, 32),
        (8, 32, True, 32),
        (32, 32, False, 32),
        (64, 64, True, 1),
        (8, 32, False, 1),
    ],
    ids=["RDNA", "Intel", "NVIDIA", "Vega", "no promise"],
)
def test_subgroups_are_used_only_at_a_size_that_the_gpu_promises(least, most, can_choose, lanes):
    assert driver.choose_lanes(least, most, can_choose) == lanes


def test_free_ranges_never_overlap_and_join_up_again():
    rng, free, taken = Random(0), memory.FreeRanges(1000), {}
    for _ in range(2000):
        size = rng.randint(1, 90)
        if rng.random() < 0.5 and (start := free.take(size)) is not None:
            assert start + size <= 1000
            assert all(start + size <= at or at + length <= start for at, length in taken.items())
            taken[start] = size
        elif taken:
            free.give_back(start := rng.choice(list(taken)), taken.pop(start))
    for start, size in taken.items():
        assert not free.all_free
        free.give_back(start, size)
    assert free.all_free


@pytest.mark.slow
def test_arrays_of_any_size_pass_through_the_staging_buffer(device):
    rng = np.random.default_rng(0)
    sizes = [0, 3, queue.STAGING_BYTES - 1000, 2000, queue.STAGING_BYTES + 5]
    arrays = [np.frombuffer(rng.bytes(size), np.uint8) for size in sizes]
    with device.session():
        buffers = [device.upload(array) for array in arrays]
        assert all(map(np.array_equal, map(device.read, buffers), arrays))


def test_freed_memory_is_used_again_in_order_and_then_goes_back_to_the_driver(device, monkeypatch):
    released, release = [], memory.Chunk.release
    monkeypatch.setattr(memory.Chunk, "release", lambda c: released.append(c.size) or release(c))
    with device.session():
        device.peak_bytes(reset=True)
        first = device.upload(np.ones(5 * MB, np.float32))
        address, copied = device.address(first), device.copy(first)
        del first
        second = device.upload(np.zeros(5 * MB, np.float32))
        assert device.address(second) == address and device.read(copied).all()
        assert device.peak_bytes() == 40 * MB
        del second, copied
        device.settle([])
    assert released.count(20 * MB) == 2


def test_the_budget_is_the_driver_s_and_a_kv_pool_fits_in_one_buffer(monkeypatch):
    ask = vk.vkGetPhysicalDeviceMemoryProperties2

    def half_taken(handle, properties):
        ask(handle, properties)
        budget = vk.ffi.cast("VkPhysicalDeviceMemoryBudgetPropertiesEXT *", properties.pNext)
        budget.heapBudget[0], budget.heapUsage[0] = 8 << 30, 4 << 30

    monkeypatch.setattr(vk, "vkGetPhysicalDeviceMemoryProperties2", half_taken)
    card = CheckedDevice(kind=CARD.kind, largest_buffer=MB)
    assert card.available_memory() == AvailableMemory(3 << 30, False, MB)
    assert CheckedDevice(kind=INTEGRATED.kind).available_memory().shared
    budget = MemoryBudget(SHAPES["1.7b"], 0).on_device(card.available_memory())
    assert budget.kv_capacity == SHAPES["1.7b"].layers * MB
    with pytest.raises(BackendError, match=r"takes buffers of 1.* MB at most.*--backend cpu"):
        card.upload(np.zeros(MB + 1, np.uint8))


def test_a_recording_is_one_submission_unless_its_launches_write_much(device, submissions):
    def three_rows(inputs, state):
        x, rows = inputs
        for _ in range(3):
            x = device.take(x, rows, x.shape[1])
        return x, state

    for width, parts in [(256, 1), (queue.SUBMISSION_BYTES // 8, 3)]:
        x = np.arange(2 * width, dtype=np.float32).reshape(2, width)
        with device.session():
            replay, rows = device.record(three_rows), device.upload(np.array([1, 0], np.int32))
            for values in (x, -x):
                inputs = [device.upload(values), rows]
                device.wait([])
                submissions.clear()
                result, _ = replay(inputs, [])
                assert len(submissions) == 1 + parts  # The first copies the inputs.
                assert np.array_equal(device.read(result), values[::-1])


def test_long_work_is_submitted_as_it_is_added(device, submissions):
    with device.session():
        x = device.upload(np.zeros((1, queue.SUBMISSION_BYTES // 8), np.float32))
        rows = device.upload(np.zeros(1, np.int32))
        submissions.clear()
        for _ in range(6):
            x = device.take(x, rows, x.shape[1])
        assert len(submissions) == 3
        device.wait([x])


def test_a_launch_that_is_too_wide_is_an_error():
    device, call = (
        CheckedDevice(most_threadgroups=(2, 2, 2)),
        make_call("fused", (96,), 32, [], THREADS=32),
    )
    with pytest.raises(BackendError, match="2 threadgroups in a row at most"):
        device.launch(call, [device.upload(np.ones(32, np.float32))] * 2)


@pytest.mark.parametrize(
    ("call", "error", "remedy"),
    [
        ("vkAllocateMemory", vk.VkErrorOutOfDeviceMemory, "memory is full.*--context"),
        ("vkQueueWaitIdle", vk.VkErrorDeviceLost, "reset the GPU.*--backend cpu"),
        ("vkQueueSubmit", vk.VkErrorUnknown, "driver failed: VkErrorUnknown"),
    ],
)
def test_a_driver_s_failure_is_an_error_with_its_remedy(device, monkeypatch, call, error, remedy):
    def fail(*_):
        raise error

    monkeypatch.setattr(vk, call, fail)
    with pytest.raises(BackendError, match=remedy), device.session():
        device.read(device.upload(np.zeros(20 * MB, np.uint8)))


def test_modules_are_cached_by_source_and_target(monkeypatch, tmp_path):
    monkeypatch.setenv("BONSAI_CACHE", str(tmp_path))
    compiled, llvm_ir = [], compiler.llvm_ir
    monkeypatch.setattr(compiler, "llvm_ir", lambda *a: compiled.append(a[1]) or llvm_ir(*a))
    CheckedDevice(), CheckedDevice(), CheckedDevice(lanes=1, sets_lanes=False)
    assert [target.lanes for target in compiled] == [8, 1]
    with pytest.raises(BackendError, match=r"Clang failed: .*undeclared identifier 'nonsense'"):
        llvm_ir("void f() { nonsense(); }", compiled[0])


def test_an_fma_that_rounds_twice_is_replaced_by_ours(monkeypatch, tmp_path):
    monkeypatch.setenv("BONSAI_CACHE", str(tmp_path))
    llvm_ir, unfused = compiler.llvm_ir, "#define __builtin_fmaf(a, b, c) ((a) * (b) + (c))\n"
    monkeypatch.setattr(compiler, "llvm_ir", lambda code, target: llvm_ir(unfused + code, target))
    entry = registry.VulkanEntry("vulkan", lambda: CheckedDevice(kind=CARD.kind))
    assert "software fma" in entry.describe() and entry.known_to_be_slow()


@pytest.mark.slow
def test_without_a_driver_the_flag_names_the_remedy():
    variables = {"VK_DRIVER_FILES": "/dev/null/none.json"}
    done = run("generate", "-m", "demo", "Hi", "--backend", "vulkan", variables=variables)
    assert done.returncode == 1 and "No Vulkan driver" in done.stderr
    assert "mesa-vulkan-drivers" in done.stderr


def test_without_the_extra_or_the_loader_the_error_names_the_remedy(monkeypatch, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra = [line.partition(";")[0] for line in project["optional-dependencies"]["vulkan"]]
    assert list(vulkan.PACKAGES) == extra
    monkeypatch.delitem(sys.modules, "bonsai_mlx.backends.vulkan.device")
    monkeypatch.delitem(sys.modules, "bonsai_mlx.backends.vulkan.driver")
    monkeypatch.delattr(vulkan, "driver")
    monkeypatch.setitem(sys.modules, "vulkan", None)
    with pytest.raises(BackendError, match=r"the extra `vulkan`.*pip install.*ziglang=="):
        registry._open_vulkan()
    (tmp_path / "vulkan.py").write_text("raise OSError('Cannot find Vulkan SDK version.')")
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["vulkan"]
    with pytest.raises(BackendError, match=r"loader was not found.*libvulkan1"):
        registry._open_vulkan()


def test_auto_verify_and_doctor_pass_over_a_software_driver(monkeypatch, caplog):
    entry = registry.VulkanEntry("vulkan", CheckedDevice)
    monkeypatch.setitem(registry.BACKENDS, "vulkan", entry)
    assert bonsai_mlx.load("demo").backend != "vulkan" and not caplog.records
    assert "vulkan" not in backend_selection.same_bits_backends(open_checkpoint("demo"))
    assert [check.ok for check in entry.checks()] == [None]


def test_only_a_gpu_with_no_matrix_unit_may_refuse_its_tiles_for_speed(device):
    def may_refuse(variant):
        return any(choice[:2] == ("gemm", False) for choice in choices(variant))

    assert may_refuse(device.default) and not may_refuse(replace(device.default, mma=True))


@pytest.mark.slow
def test_auto_races_a_gpu_once_and_takes_it_only_if_it_wins(monkeypatch, tmp_path, caplog):
    """The software driver poses as an integrated GPU, with a fake clock and no self-check."""
    monkeypatch.setattr(calibration, "_check_and_tune", lambda *_: None)
    monkeypatch.setattr(backend_selection, "_RACE_REPLY", 1)
    entry = registry.VulkanEntry("vulkan", lambda: CheckedDevice(kind=INTEGRATED.kind))
    monkeypatch.setitem(registry.BACKENDS, "vulkan", entry)
    monkeypatch.setitem(
        registry.BACKENDS, "cuda", replace(registry.BACKENDS["cuda"], expected=bool)
    )
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    raced, run_request = [], backend_selection._request_seconds

    for seconds, winner in [(2, "cpu"), (0.5, "vulkan")]:

        def timed(network, precision, seconds=seconds):
            raced.append(run_request(network, precision))
            return seconds if network.backend.name == "vulkan" else 1

        monkeypatch.setenv("BONSAI_CACHE", str(tmp_path / winner))
        monkeypatch.setattr(backend_selection, "_request_seconds", timed)
        raced.clear()
        for _ in range(2):
            assert bonsai_mlx.load("demo").backend.startswith(winner)
        assert len(raced) == 2
    assert "WARNING" not in caplog.text
