"""From a model's name to its files: short names, Hub repos and downloads."""

# These are not in catalog.py, which imports NumPy: --help must not wait for that.
DEFAULT_MODEL = "ternary-1.7b"
DEFAULT_IMAGE_MODEL = "image-ternary"
