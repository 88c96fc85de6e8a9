"""Batch jobs: a table of requests in, JSON Lines out."""
