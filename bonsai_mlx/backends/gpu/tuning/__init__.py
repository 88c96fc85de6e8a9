"""A model's first run on a GPU: checking the kernels, and choosing their variants."""
