"""The expert service: holds expert weights, and computes them for attention services."""
