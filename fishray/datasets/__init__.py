"""Building a training set from labels in any of several formats."""
