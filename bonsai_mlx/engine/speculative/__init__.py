"""Speculative decoding: drafts from n-grams, an MTP layer or a smaller model."""
