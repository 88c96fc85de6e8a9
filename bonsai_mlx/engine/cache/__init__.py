"""The KV cache and recurrent state: paging, the prefix cache, and its copy on disk.

The caches know each token by its entry in `Request.cache_keys`, which tell images apart.
"""
