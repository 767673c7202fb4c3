"""Reading, downloading and converting model files."""
