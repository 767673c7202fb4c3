"""Converts safetensors checkpoints to GGUF, in the layout that llama.cpp reads."""
