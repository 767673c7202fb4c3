"""From a conversation to the pieces of a prompt."""
