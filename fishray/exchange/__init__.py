"""Imports from and exports to other tools."""
