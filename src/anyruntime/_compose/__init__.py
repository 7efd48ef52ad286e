"""Read and check the files of a Compose project, and run it on any engine."""
