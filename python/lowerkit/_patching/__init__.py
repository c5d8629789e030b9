"""Decides which hooks are in place, and reports on them."""
