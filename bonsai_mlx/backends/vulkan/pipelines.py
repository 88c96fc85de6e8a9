"""Has the driver compile SPIR-V modules for its GPU. A driver keeps its own cache of them."""

from typing import Any

import vulkan as vk

from bonsai_mlx.backends.vulkan.driver import Gpu, explained
from bonsai_mlx.backends.vulkan.translator.emitter import LIMITS
from bonsai_mlx.backends.vulkan.translator.ir import Space

_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT


class Pipelines:
    """Makes pipelines that share one layout: every argument is a push constant."""

    def __init__(self, gpu: Gpu, device: Any) -> None:
        self._gpu, self._device = gpu, device
        arguments = vk.VkPushConstantRange(stageFlags=_COMPUTE, size=LIMITS[Space.ARGUMENTS])
        info = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[arguments])
        self.layout = vk.vkCreatePipelineLayout(device, info, None)

    def create(self, spirv: bytes) -> Any:
        """Return a module's pipeline. Several threads may call this at once."""
        device, gpu = self._device, self._gpu
        lanes = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
            requiredSubgroupSize=gpu.lanes
        )
        full_subgroups = vk.lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        with explained():
            code = vk.VkShaderModuleCreateInfo(codeSize=len(spirv), pCode=spirv)
            module = vk.vkCreateShaderModule(device, code, None)
            try:
                stage = vk.VkPipelineShaderStageCreateInfo(
                    pNext=lanes if gpu.sets_lanes else None,
                    flags=full_subgroups if gpu.lanes > 1 else 0,
                    stage=_COMPUTE,
                    module=module,
                    pName="main",
                )
                info = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
                return vk.vkCreateComputePipelines(device, vk.VK_NULL_HANDLE, 1, info, None)[0]
            finally:
                vk.vkDestroyShaderModule(device, module, None)
