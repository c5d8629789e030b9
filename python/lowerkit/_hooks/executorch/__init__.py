"""Hooks on ExecuTorch and its backends."""
