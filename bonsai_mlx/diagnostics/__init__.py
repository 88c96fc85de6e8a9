"""The measurements and checks behind `info`, `doctor`, `benchmark`, `verify` and `pull`."""
