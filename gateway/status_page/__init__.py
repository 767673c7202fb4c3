"""The web page at `/`, with its scripts and styles."""
