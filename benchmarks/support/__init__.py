"""What the benchmarks share: running services, peers and network namespaces."""
