"""Queries, reports and annotated video."""
