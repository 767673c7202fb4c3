"""Measurements of a GPU, and of GPU code without one."""
