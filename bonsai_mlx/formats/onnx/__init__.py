"""ONNX exports, read for their weights."""
