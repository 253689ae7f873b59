"""Detector training with ultralytics' trainer."""
