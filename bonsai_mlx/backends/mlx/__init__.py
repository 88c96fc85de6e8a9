"""The `mlx` backend: MLX's stock operations, on any of its devices. Its bits are its own."""
