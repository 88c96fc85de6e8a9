"""The `mlx` backend: MLX's built-in operations, which do not give the reference's bits."""
