"""The loop that turns requests into steps, and logits into responses."""
