"""Errors, symbolic dimensions and the hooks that upper layers fill."""
