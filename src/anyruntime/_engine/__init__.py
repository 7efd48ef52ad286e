"""What the backends on a container engine, and Compose, have in common."""
