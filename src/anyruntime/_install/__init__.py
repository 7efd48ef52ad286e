"""Python environments that are built on the harness, and copied into sandboxes."""
