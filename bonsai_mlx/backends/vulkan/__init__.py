"""AMD, Intel and other GPUs as a Device, through Vulkan. It needs the extra `vulkan`."""

CHOICE = "BONSAI_VULKAN_DEVICE"  # The variable that chooses among several GPUs.
PACKAGES = ("vulkan>=1.3.275.1,<2", "ziglang==0.17.1")  # Those of the extra.
