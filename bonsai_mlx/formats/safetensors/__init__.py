"""Safetensors files, and the Hugging Face and MLX folders that hold them."""
