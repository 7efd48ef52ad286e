"""Call the Docker Engine API, and run a sandbox in a container of any engine that speaks it."""
