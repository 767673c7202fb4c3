"""The check at the start: a device's kernels against the plain ops, on the model's own passes."""
