"""A small cluster, with mixed requests and random faults."""
