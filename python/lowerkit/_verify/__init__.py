"""Checks the exports that a script makes."""
