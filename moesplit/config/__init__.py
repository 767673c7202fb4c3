"""Each command's configuration, and how it is read from flags and variables."""
