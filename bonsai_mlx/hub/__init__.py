"""From a model's name to its files: short names, Hub repos and downloads."""

# Not in catalog.py, since --help must not wait for NumPy.
DEFAULT_MODEL = "ternary-1.7b"
DEFAULT_IMAGE_MODEL = "image-ternary"
