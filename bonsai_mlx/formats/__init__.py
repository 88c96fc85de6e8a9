"""Model files. Every format is read into one Checkpoint."""

DEFAULT_MODEL = "ternary-1.7b"  # Not in catalog.py, since --help must not wait for NumPy.
