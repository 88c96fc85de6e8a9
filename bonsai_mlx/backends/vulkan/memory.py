"""A GPU's memory. Drivers give it slowly and in few pieces, so we take chunks and divide them."""

import weakref
from bisect import bisect
from collections import deque
from collections.abc import Callable
from typing import Any

import vulkan as vk

from bonsai_mlx.backends.gpu.geometry import round_up
from bonsai_mlx.backends.vulkan.driver import MEMORY_BUDGET, OUT_OF_MEMORY, Gpu
from bonsai_mlx.base.errors import BackendError
from bonsai_mlx.base.files import format_size

ALIGNMENT = 256
_SHARED_CHUNK = 128 << 20
_LARGE = 16 << 20  # A larger allocation has a chunk to itself, which can go back to the driver.
_LARGE_STEP = 1 << 20  # Such chunks are multiples of this, so that their sizes recur.
_MOST_IDLE = 256 << 20  # In empty chunks that are kept for later.

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_MAPPABLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
# The properties that we want of each kind of memory, best first. Reading uncached memory is slow.
ON_DEVICE = (vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,)
ON_HOST = (_MAPPABLE | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, _MAPPABLE)


class FreeRanges:
    """The parts of a range of bytes that are not in use."""

    def __init__(self, size: int) -> None:
        self._size, self._ranges = size, [(0, size)]  # Each is (start, stop), in order.

    @property
    def all_free(self) -> bool:
        return self._ranges == [(0, self._size)]

    def take(self, size: int) -> int | None:
        """Take the first place that has room, and return its offset."""
        for n, (start, stop) in enumerate(self._ranges):
            if start + size <= stop:
                self._ranges[n : n + 1] = [(start + size, stop)] if start + size < stop else []
                return start
        return None

    def give_back(self, start: int, size: int) -> None:
        """Free a range, and join it to any free neighbours."""
        ranges, stop = self._ranges, start + size
        first = last = bisect(ranges, (start, stop))
        if first > 0 and ranges[first - 1][1] == start:
            first, start = first - 1, ranges[first - 1][0]
        if last < len(ranges) and ranges[last][0] == stop:
            last, stop = last + 1, ranges[last][1]
        ranges[first:last] = [(start, stop)]


class Chunk:
    """One allocation from the driver, with a buffer over all of it."""

    def __init__(self, gpu: Gpu, device: Any, size: int, wanted: tuple[int, ...]) -> None:
        self._device, self.size, self.free = device, size, FreeRanges(size)
        self.buffer = vk.vkCreateBuffer(
            device, vk.VkBufferCreateInfo(size=size, usage=_USAGE), None
        )
        needs = vk.vkGetBufferMemoryRequirements(device, self.buffer)
        addressable = vk.VkMemoryAllocateFlagsInfo(
            flags=vk.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT
        )
        index, _ = _memory_type(gpu, wanted, needs.memoryTypeBits)
        info = vk.VkMemoryAllocateInfo(
            pNext=addressable, allocationSize=needs.size, memoryTypeIndex=index
        )
        try:
            self.memory = vk.vkAllocateMemory(device, info, None)
        except vk.VkError:
            vk.vkDestroyBuffer(device, self.buffer, None)
            raise
        vk.vkBindBufferMemory(device, self.buffer, self.memory, 0)
        which = vk.VkBufferDeviceAddressInfo(buffer=self.buffer)
        self.address: int = vk.lib.vkGetBufferDeviceAddress(device, vk.ffi.addressof(which))

    def release(self) -> None:
        vk.vkDestroyBuffer(self._device, self.buffer, None)
        vk.vkFreeMemory(self._device, self.memory, None)


class Allocation:
    """Bytes in a chunk, which go back to the heap with the last reference to them."""

    def __init__(self, chunk: Chunk, offset: int) -> None:
        self.buffer, self.offset, self.address = chunk.buffer, offset, chunk.address + offset


class Heap:
    """Hands out the GPU's memory. Work runs in order, so freed bytes can be handed out at once."""

    def __init__(self, gpu: Gpu, device: Any, wait: Callable[[], None]) -> None:
        """`wait` finishes all queued work, after which a chunk can go back to the driver."""
        self._gpu, self._device, self._wait = gpu, device, wait
        self._chunks: list[Chunk] = []
        # Any thread may drop an allocation at any moment, so it only leaves a note here.
        self._dropped = deque[tuple[Chunk, int, int]]()
        self._used = self.peak = 0

    def allocate(self, wanted: int) -> Allocation:
        self._collect()
        size = round_up(max(wanted, 1), ALIGNMENT)
        if size > self._gpu.largest_buffer:
            raise BackendError(
                f"{self._gpu.name} takes buffers of {format_size(self._gpu.largest_buffer)} at "
                f"most, and this needs {format_size(size)}. Use a smaller model, or --backend cpu."
            )
        chunk_size = _SHARED_CHUNK
        if size > _LARGE:
            chunk_size = size = min(round_up(size, _LARGE_STEP), self._gpu.largest_buffer)
        chunk, offset = self._place(size, chunk_size)
        allocation = Allocation(chunk, offset)
        weakref.finalize(allocation, self._dropped.append, (chunk, offset, size)).atexit = False
        self._used += size
        self.peak = max(self.peak, self._used)
        return allocation

    def reset_peak(self) -> None:
        self._collect()
        self.peak = self._used

    def trim(self) -> None:
        """Finish all work, and give the empty chunks back to the driver."""
        self._wait()
        self._collect()
        for chunk in [chunk for chunk in self._chunks if chunk.free.all_free]:
            self._chunks.remove(chunk)
            chunk.release()

    def spare(self) -> int:
        """The bytes that the driver says we may still take, given what other programs hold."""
        self.trim()
        gpu, budget = self._gpu, vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
        if MEMORY_BUDGET not in gpu.extensions:
            return gpu.memory - sum(chunk.size for chunk in self._chunks)
        properties = vk.VkPhysicalDeviceMemoryProperties2(pNext=budget)
        vk.vkGetPhysicalDeviceMemoryProperties2(gpu.handle, vk.ffi.addressof(properties))
        _, heap = _memory_type(gpu, ON_DEVICE)
        return int(budget.heapBudget[heap] - budget.heapUsage[heap])

    def _place(self, size: int, chunk_size: int) -> tuple[Chunk, int]:
        """Take a place for this many bytes, in an old chunk of this size or else in a new one."""
        for chunk in self._chunks:
            if chunk.size == chunk_size and (offset := chunk.free.take(size)) is not None:
                return chunk, offset
        self._add_chunk(chunk_size)
        return self._place(size, chunk_size)

    def _add_chunk(self, size: int) -> None:
        if sum(chunk.size for chunk in self._chunks if chunk.free.all_free) > _MOST_IDLE:
            self.trim()
        try:
            chunk = Chunk(self._gpu, self._device, size, ON_DEVICE)
        except OUT_OF_MEMORY:
            self.trim()
            chunk = Chunk(self._gpu, self._device, size, ON_DEVICE)
        self._chunks.append(chunk)

    def _collect(self) -> None:
        while self._dropped:
            chunk, offset, size = self._dropped.popleft()
            chunk.free.give_back(offset, size)
            self._used -= size


def _memory_type(gpu: Gpu, wanted: tuple[int, ...], allowed: int = -1) -> tuple[int, int]:
    """Return the first type of memory with the wanted properties, and its heap.

    `allowed` has a bit for each type. Drivers list the plainer and faster types first.
    """
    memory = vk.vkGetPhysicalDeviceMemoryProperties(gpu.handle)
    return next(
        (index, memory.memoryTypes[index].heapIndex)
        for flags in wanted
        for index in range(memory.memoryTypeCount)
        if allowed >> index & 1 and memory.memoryTypes[index].propertyFlags & flags == flags
    )
