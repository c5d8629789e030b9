"""Each runtime runs in a process of its own, so that its crash is only a verdict.

`process` is the caller's side. The other modules are imported only by that child, and each one
that it is asked for has a class `Session`.
"""
