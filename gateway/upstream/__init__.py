"""The gateway as a client of the attention services."""
