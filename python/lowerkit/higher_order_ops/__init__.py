"""Our versions of torch's control-flow operators."""
