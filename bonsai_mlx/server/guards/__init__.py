"""The checks that a connection and a request pass before a route sees them."""
