"""The CPU backend: C kernels in tiers that are chosen at run time."""
