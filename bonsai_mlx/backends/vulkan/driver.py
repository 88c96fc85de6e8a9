"""Finds the machine's Vulkan GPUs and chooses one. Failures become errors that name a remedy."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import vulkan as vk

from bonsai_mlx.backends.vulkan import CHOICE
from bonsai_mlx.backends.vulkan.translator.emitter import LIMITS
from bonsai_mlx.backends.vulkan.translator.ir import Space
from bonsai_mlx.base.errors import BackendError

MEMORY_BUDGET = "VK_EXT_memory_budget"
OUT_OF_MEMORY = (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory)

_API_VERSION = vk.VK_MAKE_VERSION(1, 3, 0)
_NO_DRIVER = (
    "No Vulkan driver was found. For AMD and Intel, install Mesa's: mesa-vulkan-drivers on Debian, "
    "Ubuntu and Fedora, and vulkan-radeon or vulkan-intel on Arch."
)
# The features that the kernels need, by the structure that holds them.
_FEATURES = {
    "VkPhysicalDeviceFeatures": ("shaderInt64",),
    "VkPhysicalDeviceVulkan11Features": ("storageBuffer16BitAccess",),
    "VkPhysicalDeviceVulkan12Features": ("storageBuffer8BitAccess", "bufferDeviceAddress"),
    "VkPhysicalDeviceVulkan13Features": (
        "shaderIntegerDotProduct",
        "subgroupSizeControl",
        "computeFullSubgroups",
    ),
}
_SUBGROUP_OPERATIONS = (
    vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT
    | vk.VK_SUBGROUP_FEATURE_BALLOT_BIT
    | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
)
_MOST_THREADS = 256  # In any kernel's threadgroup.
# The kinds of GPU, best first.
_KINDS = (
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_OTHER,
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU,
)


@contextmanager
def explained() -> Iterator[None]:
    """Turn the driver's failures into BackendErrors."""
    try:
        yield
    except OUT_OF_MEMORY:
        raise BackendError(
            "The GPU's memory is full. Close other programs on it, lower --context or --kv-memory, "
            "or use --kv q8 or --backend cpu."
        ) from None
    except vk.VkErrorDeviceLost:
        raise BackendError(
            "The driver reset the GPU. Start again, or use --backend cpu, and please report the "
            "output of `bonsai-mlx doctor`."
        ) from None
    except (vk.VkError, vk.VkException) as error:
        raise BackendError(f"The Vulkan driver failed: {type(error).__name__}.") from None


@dataclass(frozen=True)
class Gpu:
    """A GPU as its driver describes it. Vulkan calls it a physical device."""

    handle: Any
    name: str
    kind: int
    memory: int  # The bytes in its largest heap of its own.
    lacks: Sequence[str]  # What the kernels need and it does not have. If any, the rest is unset.
    driver: str = ""
    lanes: int = 1  # See vulkan.h.
    sets_lanes: bool = False  # Whether a pipeline must ask for that many.
    largest_buffer: int = 0
    most_threadgroups: Sequence[int] = ()  # In each dimension of a launch.
    extensions: Sequence[str] = ()

    @property
    def is_software(self) -> bool:
        """Whether it is only a driver that runs on the CPU."""
        return bool(self.kind == vk.VK_PHYSICAL_DEVICE_TYPE_CPU)

    @property
    def has_own_memory(self) -> bool:
        return bool(self.kind == vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU)


def find_gpu() -> Gpu:
    """Return the GPU that the user chose, or else the best."""
    with explained():
        try:
            handles = vk.vkEnumeratePhysicalDevices(_instance())
        except (vk.VkErrorIncompatibleDriver, vk.VkErrorInitializationFailed):
            handles = []
        return choose([_describe(handle) for handle in handles], os.environ.get(CHOICE, ""))


def choose(gpus: Sequence[Gpu], wanted: str) -> Gpu:
    """Return the best GPU that has this number, or this text in its name."""
    if not gpus:
        raise BackendError(_NO_DRIVER)
    numbered = {str(number): gpu for number, gpu in enumerate(gpus)}
    named = [gpu for gpu in gpus if wanted.lower() in gpu.name.lower()]
    matches = [numbered[wanted]] if wanted in numbered else named
    if not matches:
        listed = "; ".join(f"{number} is {gpu.name}" for number, gpu in numbered.items())
        raise BackendError(f"{CHOICE} is {wanted!r:.40}, which is no GPU here: {listed}.")
    # A software driver must not hide the reason that a real GPU cannot be used.
    best = min(
        matches, key=lambda g: (g.is_software, bool(g.lacks), _KINDS.index(g.kind), -g.memory)
    )
    if best.lacks:
        raise BackendError(f"{best.name} lacks {', '.join(best.lacks)}. A newer driver may help.")
    return best


def open_device(gpu: Gpu) -> tuple[Any, int]:
    """Return a logical device with the features that we need, and the family of its one queue."""
    families = vk.vkGetPhysicalDeviceQueueFamilyProperties(gpu.handle)
    flags = {number: family.queueFlags for number, family in enumerate(families)}
    computing = [number for number in flags if flags[number] & vk.VK_QUEUE_COMPUTE_BIT]
    # A queue without graphics leaves the desktop its own.
    family = min(computing, key=lambda number: flags[number] & vk.VK_QUEUE_GRAPHICS_BIT)
    features = _feature_structures(enabled=True)
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[0.5])
    info = vk.VkDeviceCreateInfo(
        pNext=features[0],
        pQueueCreateInfos=[queue],
        ppEnabledExtensionNames=[name for name in gpu.extensions if name == MEMORY_BUDGET],
    )
    return vk.vkCreateDevice(gpu.handle, info, None), family


@cache
def _instance() -> Any:
    application = vk.VkApplicationInfo(pApplicationName="bonsai-mlx", apiVersion=_API_VERSION)
    return vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)


def _describe(handle: Any) -> Gpu:
    basics = vk.vkGetPhysicalDeviceProperties(handle)
    name, kind, limits = basics.deviceName, basics.deviceType, basics.limits
    memory = vk.vkGetPhysicalDeviceMemoryProperties(handle)
    heaps = memory.memoryHeaps[0 : memory.memoryHeapCount]
    own = [heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT]
    size = max(own, default=0)
    if basics.apiVersion < _API_VERSION:
        return Gpu(handle, name, kind, size, ["Vulkan 1.3"])

    # Each version of Vulkan added a structure of properties.
    v13 = vk.VkPhysicalDeviceVulkan13Properties()
    v12 = vk.VkPhysicalDeviceVulkan12Properties(pNext=v13)
    v11 = vk.VkPhysicalDeviceVulkan11Properties(pNext=v12)
    properties = vk.VkPhysicalDeviceProperties2(pNext=v11)
    vk.vkGetPhysicalDeviceProperties2(handle, vk.ffi.addressof(properties))
    has = _features(handle) | {
        "shaderSignedZeroInfNanPreserveFloat32": v12.shaderSignedZeroInfNanPreserveFloat32,
        "subgroup arithmetic, ballots and shuffles": (
            v11.subgroupSupportedOperations & _SUBGROUP_OPERATIONS == _SUBGROUP_OPERATIONS
        ),
        "32 kB of shared memory": limits.maxComputeSharedMemorySize >= LIMITS[Space.THREADGROUP],
        f"workgroups of {_MOST_THREADS}": limits.maxComputeWorkGroupSize[0] >= _MOST_THREADS,
    }
    sets_lanes = bool(v13.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT)
    lanes = choose_lanes(v13.minSubgroupSize, v13.maxSubgroupSize, sets_lanes)
    extensions = vk.vkEnumerateDeviceExtensionProperties(handle, None)
    return Gpu(
        handle,
        name,
        kind,
        size,
        lacks=[need for need, met in has.items() if not met],
        driver=b" ".join(map(vk.ffi.string, (v12.driverName, v12.driverInfo))).decode(),
        lanes=lanes,
        sets_lanes=sets_lanes and lanes > 1,
        largest_buffer=min(v11.maxMemoryAllocationSize, v13.maxBufferSize),
        most_threadgroups=tuple(limits.maxComputeWorkGroupCount),
        extensions=[extension.extensionName for extension in extensions],
    )


def choose_lanes(least: int, most: int, can_choose: bool) -> int:
    """Return the widest subgroup, up to 32 lanes, that the GPU is sure to use. Otherwise 1."""
    if least > 32 or not (can_choose or least == most):
        return 1
    return min(most, 32)


def _features(handle: Any) -> dict[str, bool]:
    """Return whether a GPU has each feature that we need."""
    head, *rest = _feature_structures(enabled=False)
    vk.vkGetPhysicalDeviceFeatures2(handle, vk.ffi.addressof(head))
    filled = zip([head.features, *rest], _FEATURES.values(), strict=True)
    return {name: bool(getattr(structure, name)) for structure, names in filled for name in names}


def _feature_structures(enabled: bool) -> list[Any]:
    """Return the structures of features, each of which points to the next."""
    core, *later = (
        getattr(vk, structure)(**dict.fromkeys(names, enabled))
        for structure, names in _FEATURES.items()
    )
    chain = [vk.VkPhysicalDeviceFeatures2(features=core), *later]
    for structure, following in pairwise(chain):
        structure.pNext = vk.ffi.addressof(following)
    return chain
