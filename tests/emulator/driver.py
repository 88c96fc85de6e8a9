"""A stand-in for NVIDIA's driver, beneath the real bindings, that enforces the manual's rules.

Each method has the C function's arguments, as integers. A "cubin" is CUDA source, which the
stand-in runs on the CPU.
"""

import ctypes
import inspect
import itertools
import re
import threading
from collections import Counter
from functools import cache

import numpy as np

from bonsai_mlx.backends.cuda.device import CudaDevice
from bonsai_mlx.metal import KERNELS
from tests.emulator.compiler import c_library
from tests.emulator.entries import cuda_kernel, cuda_parameters
from tests.emulator.guards import guarded_bytes

INVALID_VALUE, OUT_OF_MEMORY = 1, 2
_INTEGRATED, _MAJOR, _MINOR, _HOST_TABLES, _POOLS = 18, 75, 76, 100, 115  # CUdevice_attribute
_RELEASE_THRESHOLD, _USED_HIGH = 4, 8  # CUmemPool_attribute
_NEED_NO_CONTEXT = ("cuDriverGetVersion", "cuInit", "cuDevice", "cuCtxPushCurrent")


class Refusal(Exception):
    """A status that the driver would return to a correct program too."""


def _put(address, value, type_=ctypes.c_uint64):
    type_.from_address(address).value = value


def _words(address, count, type_=ctypes.c_uint64):
    return list((type_ * count).from_address(address))


def _int(register):
    return register & 0xFFFF_FFFF


class Driver:
    def __init__(self):
        self._handles, self._numbers = {}, itertools.count(0x1000, 0x10)
        self._memory, self._thread = {}, threading.local()
        self._initialized, self._peak = False, 0
        self.reset()

    def reset(self):
        """Set what a test may change."""
        self.version, self.chip, self.capacity, self.failure = 13000, 90, 16 << 30, {}
        self.backwards = self.integrated = False
        self.complaints, self.calls = [], Counter()

    @property
    def used(self):
        return sum(size for size, _ in list(self._memory.values()))

    def call(self, name, *arguments):
        self.calls[name] += 1
        try:
            if name in self.failure:
                raise Refusal(self.failure[name])
            assert self._initialized or name in _NEED_NO_CONTEXT[:2], "before cuInit"
            assert self._contexts or name.startswith(_NEED_NO_CONTEXT), "with no current context"
            getattr(self, name)(*arguments)
        except Refusal as refusal:
            return refusal.args[0]
        except Exception as error:
            self.complaints.append(f"{name}: {error!r}")
            return INVALID_VALUE
        return 0

    @property
    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def _new(self, out, type_, value=None):
        self._handles[handle := next(self._numbers)] = type_, value
        _put(out, handle)

    def _get(self, handle, type_):
        assert self._handles.get(handle, [None])[0] == type_, f"no live {type_}"
        return self._handles[handle][1]

    def _check(self, address, size=0):
        """Check a device pointer. The product never points into the middle of an allocation."""
        assert address in self._memory, "not an allocation, or a freed one"
        assert size <= self._memory[address][0], "past the end of an allocation"

    def cuDriverGetVersion(self, out):
        _put(out, self.version, ctypes.c_int)

    def cuInit(self, flags):
        assert _int(flags) == 0
        self._initialized = True

    def cuDeviceGet(self, out, ordinal):
        _put(out, _int(ordinal), ctypes.c_int)

    def cuDeviceGetName(self, out, length, device):
        ctypes.memmove(out, b"Emulator\0junk", min(13, _int(length)))

    def cuDeviceGetAttribute(self, out, which, device):
        values = {_MAJOR: self.chip // 10, _MINOR: self.chip % 10, _POOLS: 1}
        values |= dict.fromkeys((_INTEGRATED, _HOST_TABLES), self.integrated)
        _put(out, values[_int(which)], ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, out, device):
        self._new(out, "context")

    def cuDeviceGetDefaultMemPool(self, out, device):
        self._new(out, "pool")

    def cuCtxPushCurrent(self, context):
        self._contexts.append(self._get(context, "context"))

    def cuCtxPopCurrent(self, out):
        self._contexts.pop()

    def cuStreamCreate(self, out, flags):
        assert _int(flags) in (0, 1)
        self._new(out, "stream")

    def cuStreamSynchronize(self, stream):
        self._get(stream, "stream")

    def cuMemGetInfo(self, free, total):
        _put(free, self.capacity - self.used)
        _put(total, self.capacity)

    def cuMemPoolSetAttribute(self, pool, which, value):
        self._get(pool, "pool")
        if _int(which) != _RELEASE_THRESHOLD:
            assert (_int(which), _words(value, 1)) == (_USED_HIGH, [0]), "a mark can only be reset"
            self._peak = self.used

    def cuMemPoolGetAttribute(self, pool, which, out):
        assert _int(which) == _USED_HIGH
        _put(out, self._peak)

    def cuMemPoolTrimTo(self, pool, kept):
        self._get(pool, "pool")

    def cuMemAllocAsync(self, out, size, stream):
        self._get(stream, "stream")
        assert size > 0
        if self.used + size > self.capacity:
            raise Refusal(OUT_OF_MEMORY)
        memory = guarded_bytes(size + -size % 16, at_start=self.backwards)
        memory[: 1 << 22] = 0xFF
        self._memory[memory.ctypes.data] = size, memory
        self._peak = max(self._peak, self.used)
        _put(out, memory.ctypes.data)

    def cuMemFreeAsync(self, address, stream):
        self._get(stream, "stream")
        self._check(address)
        del self._memory[address]

    def _copy(self, target, origin, size, stream, *on_device):
        self._get(stream, "stream")
        for address in on_device:
            self._check(address, size)
        assert {target, origin} & self._memory.keys() == set(on_device) and target != origin
        ctypes.memmove(target, origin, size)

    def cuMemcpyHtoDAsync(self, target, origin, size, stream):
        self._copy(target, origin, size, stream, target)

    def cuMemcpyDtoHAsync(self, target, origin, size, stream):
        self._copy(target, origin, size, stream, origin)

    def cuMemcpyDtoDAsync(self, target, origin, size, stream):
        self._copy(target, origin, size, stream, target, origin)

    def cuModuleLoadData(self, out, image):
        self._new(out, "module", ctypes.string_at(image).decode())

    def cuModuleGetFunction(self, out, module, name):
        source = self._get(module, "module")
        assert f" {ctypes.string_at(name).decode()}(" in source
        self._new(out, "function", (source, cuda_kernel(source, self.chip)))

    def _launch(self, function, sizes, parameters, extra):
        """Copy the arguments, as the driver does, and return the work."""
        source, kernel = self._get(function, "function")
        x, y, z, *block, dynamic = map(_int, sizes)
        bound = int(re.search(r"__launch_bounds__\((\d+)", source)[1])
        assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16, "an impossible grid"
        assert 0 < block[0] <= min(bound, 1024) and block[1:] == [1, 1], "an impossible block"
        assert kernel.threadgroup_bytes + dynamic <= 48 << 10, "too much shared memory"
        assert not extra, "both kernelParams and extra"
        shapes = ["Shape" in declared for declared in cuda_parameters(source)]
        values = np.zeros((len(shapes), 2), np.uint64)
        for row, shape, at in zip(values, shapes, _words(parameters, len(shapes)), strict=True):
            count = 2 if shape else 1
            row[:count] = _words(at, count)

        def run():
            for row, shape in zip(values, shapes, strict=True):
                if not shape:
                    self._check(int(row[0]))
            grid, arguments = (x * block[0], y, z), [row.ctypes.data for row in values]
            fault = kernel.run(arguments, grid, block[0], self.backwards)
            assert not fault, fault

        return run

    def cuLaunchKernel(self, function, x, y, z, bx, by, bz, shared, stream, parameters, extra):
        self._get(stream, "stream")
        self._launch(function, (x, y, z, bx, by, bz, shared), parameters, extra)()

    def cuGraphCreate(self, out, flags):
        assert _int(flags) == 0
        self._new(out, "graph", [])

    def cuGraphAddKernelNode(self, out, graph, dependencies, count, node):
        nodes, (function, *_, parameters, extra) = self._get(graph, "graph"), _words(node, 7)
        after = (
            [self._get(handle, "node") for handle in _words(dependencies, count)] if count else []
        )
        assert after == nodes[-1:], "a node that may run beside the one before"
        nodes.append(self._launch(function, _words(node + 8, 7, ctypes.c_uint), parameters, extra))
        self._new(out, "node", nodes[-1])

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._new(out, "executable graph", list(self._get(graph, "graph")))

    def cuGraphLaunch(self, graph, stream):
        self._get(stream, "stream")
        for run in self._get(graph, "executable graph"):
            run()

    def cuGraphDestroy(self, graph):
        self._get(graph, "graph")
        del self._handles[graph]

    def cuGraphExecDestroy(self, graph):
        self._get(graph, "executable graph")
        del self._handles[graph]


@cache
def install():
    """Become this process's driver, for good."""
    driver, callbacks = Driver(), {}

    def resolve(symbol):
        if not (method := getattr(driver, name := symbol.decode(), None)):
            return None
        arguments = [ctypes.c_uint64] * len(inspect.signature(method).parameters)
        callback = ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(lambda *a: driver.call(name, *a))
        return ctypes.cast(callbacks.setdefault(name, callback), ctypes.c_void_p).value

    driver.resolver = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(resolve)
    library = c_library("libcuda.c", "-Wl,-soname,libcuda.so.1")
    pointer = ctypes.cast(driver.resolver, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "resolve").value = pointer
    return driver


class EmulatedCard(CudaDevice):
    """The product's own device, with source in the place of cubins. `edit` plants faults."""

    virtual, version = True, "no compiler"

    def __init__(self, edit=lambda source: source):
        self.driver, self._edit = install(), edit
        super().__init__(KERNELS, lambda chip: self)

    def cubin(self, text):
        source = self._edit(text)
        cuda_kernel(source, self.driver.chip)  # Here, so that several compile at once.
        return source.encode()
