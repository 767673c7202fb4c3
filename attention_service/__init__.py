"""The attention service: everything of a model but its experts."""
