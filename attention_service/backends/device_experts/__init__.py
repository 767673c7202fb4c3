"""Experts on the attention service's own device: a cache for decode, and streaming for prompts."""
