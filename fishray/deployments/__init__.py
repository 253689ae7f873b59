"""Resolves sheets and sequences into sampling units."""
