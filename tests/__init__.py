import os

# Triton reads this when it is imported. `make test-gpu` sets TEST_DEVICE.
os.environ.setdefault("TRITON_INTERPRET", "0" if os.environ.get("TEST_DEVICE") else "1")
