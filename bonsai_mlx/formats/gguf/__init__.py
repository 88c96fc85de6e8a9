"""The GGUF container and its block layouts."""
