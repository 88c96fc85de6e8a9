"""The routes that are more than a protocol's request for a reply."""
