"""Images in prompts: from a file to tokens, cache keys and the vision tower's rows."""
