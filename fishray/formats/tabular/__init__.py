"""CSV, Excel and JSON tables."""
