"""The commands that are not services."""
