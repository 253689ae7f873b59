"""Search for tracker settings."""
