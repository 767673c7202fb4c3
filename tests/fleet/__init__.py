"""Expert nodes, and several of them together."""
