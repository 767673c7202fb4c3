"""Tokenizers, text streams, and files that people type."""
