"""The C++ kernels and the plain ops, against numpy."""
