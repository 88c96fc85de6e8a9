"""The KV cache and recurrent state: paging, the prefix cache, and its copy on disk.

The caches know each token by its key in `Request.keys`, which tells images apart.
"""
