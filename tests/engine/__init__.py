"""The attention service: requests, scheduling, sampling and the graph runner."""
