"""Templates and charts for self-contained HTML pages."""
