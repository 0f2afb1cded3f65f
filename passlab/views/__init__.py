"""Widgets and static pictures."""
