"""From token ids to replies: scheduling, the KV cache, sampling and speculative decoding.

`Engine` turns a prompt into a `Request`. `EngineCore` then loops: the `Scheduler` picks a step's
work, the `ModelRunner` runs it, and each request takes its logits.
"""
