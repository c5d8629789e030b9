"""Reads a TorchScript graph for the NNAPI lowering in C."""
