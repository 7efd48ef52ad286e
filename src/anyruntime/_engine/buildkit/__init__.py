"""The client's side of a BuildKit build, which the `docker` command leaves to its buildx plugin."""
