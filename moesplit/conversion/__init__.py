"""Converts safetensors checkpoints to GGUF, in the layout that llama.cpp reads."""

FILE_TYPES = ("Q8_0", "Q4_0", "BF16", "F16", "F32")
