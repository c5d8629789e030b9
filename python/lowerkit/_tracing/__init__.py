"""Spares torch's tracer the work that it repeats. It knows FX, and no file format."""
