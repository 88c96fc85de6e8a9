"""The Metal backend: custom kernels on packed weights, in a lazy MLX graph."""
