"""Measuring what a pass is worth."""
