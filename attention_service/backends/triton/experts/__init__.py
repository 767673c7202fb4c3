"""The Triton kernels for experts on the device. docs/gpu-experts.md describes them."""
