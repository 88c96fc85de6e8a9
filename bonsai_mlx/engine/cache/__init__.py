"""The KV cache and recurrent state: paging, the prefix cache, and its copy on disk."""
