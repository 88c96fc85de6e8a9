"""The architecture, its weights, and its RoPE tables."""
