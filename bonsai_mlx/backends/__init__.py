"""The protocol that backends meet, the arithmetic that they reproduce, and the backends."""
