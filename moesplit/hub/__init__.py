"""Turns a model's name into a local file, with downloads from Hugging Face."""
