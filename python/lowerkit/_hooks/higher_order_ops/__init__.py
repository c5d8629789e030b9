"""Hooks on torch's control-flow operators."""
