import os

# Test processes run side by side, and the tiny models gain nothing from more threads.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")

# Triton reads this when it is imported. `make test-gpu` sets TEST_DEVICE.
os.environ.setdefault("TRITON_INTERPRET", "0" if os.environ.get("TEST_DEVICE") else "1")
