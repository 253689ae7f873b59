"""Detection and tracking metrics, computed on arrays. They equal those of ultralytics and TrackEval."""
