"""Batch jobs: a table of requests in, JSON Lines out. Start at `job.py`."""
