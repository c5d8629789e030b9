"""Moves a weight's bytes from a tensor to a file, touching them once."""
