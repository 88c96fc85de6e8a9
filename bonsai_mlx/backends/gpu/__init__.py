"""Host code that all GPUs share: launches, weights, KV pools, the self-check and the tuner."""
