"""The Runtime contract. Nothing here imports a backend, except by name through the registry."""
