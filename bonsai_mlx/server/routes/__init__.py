"""The routes for embeddings, images, tokens and status."""
