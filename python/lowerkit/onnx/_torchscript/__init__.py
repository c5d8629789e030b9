"""Quicker steps for the TorchScript exporter, which `dynamo=False` selects."""
