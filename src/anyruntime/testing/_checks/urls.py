"""Forwarding HTTP from the sandbox to a URL."""
