"""Patterns, rules, the driver, passes, managers and observers."""
