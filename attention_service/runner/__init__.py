"""Loads the model onto a backend, and runs its steps."""
