"""Reads GGUF files: their headers, metadata and tensors."""
