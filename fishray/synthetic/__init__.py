"""Synthetic videos with ground-truth tracks, for the demo, the tests and the starter model."""
