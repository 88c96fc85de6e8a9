"""The GPU's one queue, on which launches and copies run in order, and the way to and from the host.

Each command is followed by a barrier. The calls that a step makes hundreds of go straight to
`vk.lib`, the C functions, since the bindings' wrappers cost ten times as much.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import vulkan as vk
from numpy.typing import NDArray

from bonsai_mlx.backends.gpu.geometry import round_up
from bonsai_mlx.backends.gpu.queued_device import KernelLaunch
from bonsai_mlx.backends.vulkan.driver import Gpu
from bonsai_mlx.backends.vulkan.memory import ALIGNMENT, ON_HOST, Allocation, Chunk

STAGING_BYTES = 32 << 20
# A driver resets a GPU whose submission runs for seconds. A launch's work grows with its output, so
# a submission ends at this many bytes: a layer of prefill, or a whole step of decode. Untimed.
SUBMISSION_BYTES = 16 << 20
_SUBMISSION_LAUNCHES = 64  # Unless recorded. The GPU then works while Python adds more.

_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_STAGES = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
_FOR_GPU = vk.VkMemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES)
_FOR_HOST = vk.VkMemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=vk.VK_ACCESS_HOST_READ_BIT)


class Commands:
    """A command buffer: the launches and copies of one submission."""

    def __init__(self, handle: Any, layout: Any) -> None:
        self.handle, self._layout = handle, layout
        self.launches = self.output_bytes = 0
        vk.vkBeginCommandBuffer(handle, vk.VkCommandBufferBeginInfo())

    def launch(self, launch: KernelLaunch) -> None:
        handle, arguments = self.handle, b"".join(launch.arguments)
        vk.lib.vkCmdBindPipeline(handle, vk.VK_PIPELINE_BIND_POINT_COMPUTE, launch.function)
        vk.lib.vkCmdPushConstants(handle, self._layout, _COMPUTE, 0, len(arguments), arguments)
        vk.lib.vkCmdDispatch(handle, *launch.threadgroups)
        self.barrier()
        self.launches += 1
        self.output_bytes += launch.output_bytes

    def copy(self, origin: Any, start: int, target: Any, place: int, size: int) -> None:
        """Copy bytes from `start` in one buffer to `place` in another."""
        region = vk.ffi.new("VkBufferCopy *", (start, place, size))
        vk.lib.vkCmdCopyBuffer(self.handle, origin, target, 1, region)
        self.barrier()

    def barrier(self, stages: int = _STAGES, access: Any = _FOR_GPU) -> None:
        """Make later commands, or the host, wait for all earlier commands and see their writes."""
        none, memory = vk.ffi.NULL, vk.ffi.addressof(access)
        vk.lib.vkCmdPipelineBarrier(self.handle, _STAGES, stages, 0, 1, memory, 0, none, 0, none)

    def end(self) -> None:
        vk.vkEndCommandBuffer(self.handle)


class Recording:
    """Command buffers that can be submitted again and again."""

    def __init__(self, queue: "Queue", parts: list[Commands]) -> None:
        self._queue, self._parts = queue, parts

    def replay(self) -> None:
        self._queue.submit(self._parts)


class Queue:
    """Collects commands and submits them.

    All data passes through a staging buffer, since the host cannot reach most of a card's memory.
    An integrated GPU could do without, but then an upload would have to wait for earlier work.
    """

    def __init__(self, gpu: Gpu, device: Any, family: int, layout: Any) -> None:
        self._device, self._layout = device, layout
        self._queue = vk.vkGetDeviceQueue(device, family, 0)
        reusable = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        info = vk.VkCommandPoolCreateInfo(flags=reusable, queueFamilyIndex=family)
        self._pool = vk.vkCreateCommandPool(device, info, None)
        self._open: Commands | None = None  # Not yet submitted.
        self._running: list[Commands] = []  # Submitted, and not yet waited for.
        self._unused = deque[Any]()  # The handles of Commands that have become garbage.
        self._staging = Chunk(gpu, device, STAGING_BYTES, ON_HOST)
        mapped = vk.vkMapMemory(device, self._staging.memory, 0, STAGING_BYTES, 0)
        self._staged, self._staged_bytes = np.frombuffer(mapped, np.uint8), 0

    def launch(self, launch: KernelLaunch) -> None:
        commands = self._commands()
        commands.launch(launch)
        if commands.output_bytes >= SUBMISSION_BYTES or commands.launches >= _SUBMISSION_LAUNCHES:
            self.submit()

    def copy(self, origin: Allocation, target: Allocation, size: int) -> None:
        if size:
            self._commands().copy(origin.buffer, origin.offset, target.buffer, target.offset, size)

    def write(self, target: Allocation, data: NDArray[np.uint8]) -> None:
        for done in range(0, len(data), STAGING_BYTES):
            piece = data[done : done + STAGING_BYTES]
            start, place = self._stage(len(piece)), target.offset + done
            self._staged[start : start + len(piece)] = piece
            self._commands().copy(self._staging.buffer, start, target.buffer, place, len(piece))

    def read(self, origin: Allocation, data: NDArray[np.uint8]) -> None:
        """Wait for all work, and fill `data`."""
        for done in range(0, len(data), STAGING_BYTES):
            piece = data[done : done + STAGING_BYTES]
            start, place = origin.offset + done, self._stage(len(piece))
            commands = self._commands()
            commands.copy(origin.buffer, start, self._staging.buffer, place, len(piece))
            commands.barrier(vk.VK_PIPELINE_STAGE_HOST_BIT, _FOR_HOST)
            self.wait()
            piece[:] = self._staged[place : place + len(piece)]

    def record(self, launches: Sequence[KernelLaunch]) -> Recording:
        parts: list[Commands] = []
        for launch in launches:
            if not parts or parts[-1].output_bytes >= SUBMISSION_BYTES:
                parts.append(self._new_commands())
            parts[-1].launch(launch)
        for part in parts:
            part.end()
        return Recording(self, parts)

    def submit(self, recorded: Sequence[Commands] = ()) -> None:
        """Start the commands so far, and then any recorded ones."""
        if any(part in self._running for part in recorded):  # Vulkan forbids running one twice.
            self.wait()
        collected, self._open = self._open, None
        if collected:
            collected.end()
        for commands in [collected, *recorded] if collected else recorded:
            self._running.append(commands)
            info = vk.VkSubmitInfo(pCommandBuffers=[commands.handle])
            vk.vkQueueSubmit(self._queue, 1, info, vk.VK_NULL_HANDLE)

    def wait(self) -> None:
        self.submit()
        vk.vkQueueWaitIdle(self._queue)
        self._running.clear()
        self._staged_bytes = 0

    def _stage(self, size: int) -> int:
        """Take some bytes of the staging buffer until the next wait, and return their offset."""
        if self._staged_bytes + size > STAGING_BYTES:
            self.wait()
        start = self._staged_bytes
        self._staged_bytes += round_up(size, ALIGNMENT)
        return start

    def _commands(self) -> Commands:
        self._open = self._open or self._new_commands()
        return self._open

    def _new_commands(self) -> Commands:
        if not self._unused:
            info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
            self._unused.extend(vk.vkAllocateCommandBuffers(self._device, info))
        commands = Commands(self._unused.pop(), self._layout)
        weakref.finalize(commands, self._unused.append, commands.handle).atexit = False
        return commands
