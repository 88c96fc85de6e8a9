"""From load settings to a running engine: the choice of backend and the memory budget."""
