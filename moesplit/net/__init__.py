"""Addresses, TLS, gRPC servers and channels, and the limits on their peers."""
