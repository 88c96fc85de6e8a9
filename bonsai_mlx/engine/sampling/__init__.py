"""From logits to the next token: the sampler, and the grammars that guide it."""
