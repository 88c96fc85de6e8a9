"""Array ops: operations on whole arrays, for models that keep no state, such as image models."""
