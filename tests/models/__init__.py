"""Whole models, against transformers and llama.cpp."""
