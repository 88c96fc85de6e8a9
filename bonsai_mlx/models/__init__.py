"""A module for each architecture, the layers that they share, and their loading."""
