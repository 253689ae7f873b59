"""Scan, partition, detect, commit, track and count."""
