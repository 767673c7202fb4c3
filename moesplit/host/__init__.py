"""This machine and this process: cores, memory, signals and the terminal."""
