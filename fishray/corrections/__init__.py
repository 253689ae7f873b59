"""Review edits, applied to tracks and labels."""
