"""Stubs generated from protos/moesplit/v1 by `make stubs`."""
