"""Text on its way into the model and out of it."""
