"""Times a running server, for `moesplit bench` and the benchmarks."""
