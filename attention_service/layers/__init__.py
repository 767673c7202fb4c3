"""The layers that model families are built from. Each loads its own tensors."""
