"""Graphs as pictures: what to draw, where it goes, and the SVG."""
