"""Small files of experts, nodes in the test's process, and streams that run late."""
