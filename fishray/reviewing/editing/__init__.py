"""Translates an edit action into annotations to add and annotation IDs to remove."""
