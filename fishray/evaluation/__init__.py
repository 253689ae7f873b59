"""Tracks and group sizes, scored against labels."""
