"""Hooks on torch.backends._nnapi."""
