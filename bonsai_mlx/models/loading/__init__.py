"""Checkpoints from GGUF files, Hugging Face folders and ONNX exports."""
