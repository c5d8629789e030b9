"""Hooks on torch.export, and on the FX tracer below it."""
