"""The commands, and the host that they run on."""
