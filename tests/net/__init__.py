"""HTTP/2, TLS, the token and the limits on peers."""
