"""Counts and summaries of tracks, computed on arrays without I/O."""
