"""Terminals with a screen."""
