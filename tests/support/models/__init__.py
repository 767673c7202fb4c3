"""Tiny models, and the references that they are compared with."""
