"""The chat page: its routes, its Markdown and its static files."""
