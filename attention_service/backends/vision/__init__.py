"""The encoders for images, in plain torch."""
