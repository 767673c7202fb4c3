"""The REST gateway. It needs no model file: it asks the attention service."""
