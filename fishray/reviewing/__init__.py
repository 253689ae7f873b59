"""The review tool: an HTTP server for a results directory, and its browser client in `static/`."""
