"""Checks and evaluates an NNAPI model without a device. It shares only the codes with C."""
