"""ExecuTorch's Arm backend: constants on their way into a TOSA flatbuffer."""
