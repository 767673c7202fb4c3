"""The GPU's code: interpreted, compiled for GPUs that are absent, or on a real one."""
