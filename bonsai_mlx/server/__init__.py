"""The HTTP API. Each dialect is a thin translation to and from one kind of call."""
