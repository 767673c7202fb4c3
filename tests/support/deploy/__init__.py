"""Containers and networks, without an engine."""
