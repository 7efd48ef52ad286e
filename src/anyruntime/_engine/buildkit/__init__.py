"""This is the client's side of a BuildKit build, which `docker` leaves to its buildx plugin."""
