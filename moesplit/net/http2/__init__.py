"""The thin end: one bidirectional gRPC call, read and written by the thread that computes.

grpcio hands every message from thread to thread, which costs several hundred microseconds for a
round trip. This has no threads of its own, and speaks to grpcio at the other end just as well.
"""
