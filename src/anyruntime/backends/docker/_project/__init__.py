"""Running a Compose project on a Docker engine."""
