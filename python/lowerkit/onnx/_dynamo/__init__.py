"""Quicker steps for the default exporter."""
