"""Model files. Every format is read into one Checkpoint."""
