"""The card, and the calls to NVIDIA's driver, with its failures as errors that name a remedy."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cuda.bindings import driver as cu

from bonsai_mlx.base.errors import BackendError

OLDEST_DRIVER, OLDEST_CHIP = 13000, 75  # What CUDA 13 needs: driver 580, and Turing.

_NO_DRIVER = "No NVIDIA driver was found. Install version 580 or later."
_REMEDIES = {
    cu.CUresult.CUDA_ERROR_STUB_LIBRARY: _NO_DRIVER,
    cu.CUresult.CUDA_ERROR_NO_DEVICE: (
        "The NVIDIA driver finds no card. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
    ),
    cu.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: (
        "The NVIDIA driver's library and its kernel module differ in version. Restart the machine."
    ),
    cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY: (
        "The GPU's memory is full. Close other programs on it, lower --context or --kv-memory, "
        "or use --kv q8 or --backend cpu."
    ),
}


def checked(result: tuple[Any, ...]) -> Any:
    """Return what a driver call gave beside its status."""
    status, *values = result
    if status:
        raise BackendError(_REMEDIES.get(status) or f"The NVIDIA driver failed: {status.name}.")
    return values[0] if len(values) == 1 else values


class Card:
    """The first card that CUDA_VISIBLE_DEVICES leaves, with one stream for all of our work."""

    def __init__(self) -> None:
        try:
            self.driver_version: int = checked(cu.cuDriverGetVersion())
        except RuntimeError:
            raise BackendError(_NO_DRIVER) from None
        if self.driver_version < OLDEST_DRIVER:
            raise BackendError(
                f"The NVIDIA driver is for CUDA {self.driver_version // 1000}."
                f"{self.driver_version % 1000 // 10}, and we need 13. Install version 580 or later."
            )
        checked(cu.cuInit(0))
        device = checked(cu.cuDeviceGet(0))
        self.name: str = checked(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()

        def attribute(name: str) -> int:
            which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(cu.cuDeviceGetAttribute(which, device)))

        major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.chip = 10 * major + minor
        if self.chip < OLDEST_CHIP:
            raise BackendError(
                f"The {self.name} is sm_{self.chip}, and we need sm_75 (RTX 20, T4) or later."
            )
        if not attribute("MEMORY_POOLS_SUPPORTED"):
            raise BackendError(
                f"The {self.name} has no memory pools. On a vGPU, turn on unified memory."
            )
        self.integrated = bool(attribute("INTEGRATED"))
        self.reads_host_memory = bool(attribute("PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES"))
        self._context = checked(cu.cuDevicePrimaryCtxRetain(device))
        with self.current():
            self.stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self.pool = checked(cu.cuDeviceGetDefaultMemPool(device))

    def wait(self) -> None:
        checked(cu.cuStreamSynchronize(self.stream))

    def release_with(self, owner: object, release: Callable[..., Any], *arguments: Any) -> None:
        """Make this driver call once `owner` is garbage."""
        weakref.finalize(owner, self._release, release, arguments).atexit = False

    def _release(self, release: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        with suppress(BackendError), self.current():  # A failed card frees all at the exit.
            release(*arguments)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this card the thread's current one, and then restore what other libraries had."""
        checked(cu.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()
