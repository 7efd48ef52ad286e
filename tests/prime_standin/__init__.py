"""A loopback server that speaks Prime's routes to its unmodified SDK. `client.py` drives it."""
