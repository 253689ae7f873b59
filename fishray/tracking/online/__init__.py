"""The frame-by-frame trackers."""
