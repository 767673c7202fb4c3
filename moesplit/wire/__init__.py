"""What the protos' messages mean: their errors, limits, bitmaps and JSON."""
