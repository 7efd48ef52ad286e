"""The Docker Engine API, and a sandbox in one container of any engine that speaks it."""
