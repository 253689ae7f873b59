"""The audit: a probability sample of frames, and the abundance that it implies, with confidence intervals."""
