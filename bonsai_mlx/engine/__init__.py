"""From token ids to replies: scheduling, KV pages and sampling."""
