"""Write any checkpoint that bonsai-mlx reads as a GGUF."""

from bonsai_mlx.convert.converter import Report, convert

__all__ = ["Report", "convert"]
