"""`map` on tensors that have values: a loop in C."""
