"""From the bytes of images to their rows in a prompt."""
