"""Loads and saves models whose weights stay on disk."""
