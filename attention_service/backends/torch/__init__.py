"""The backend in plain torch, with CUDA graphs on a GPU."""
