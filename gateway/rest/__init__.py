"""The HTTP server: routes, keys, request bodies, event streams and OpenAPI."""
