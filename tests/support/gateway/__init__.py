"""Clients of the gateway, and a scripted service behind it."""
