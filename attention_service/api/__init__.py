"""The Inference service of gRPC, and the figures that it reports."""
