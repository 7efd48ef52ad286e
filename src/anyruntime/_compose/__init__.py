"""A Compose project: reading and checking its files, and running it on any engine."""
