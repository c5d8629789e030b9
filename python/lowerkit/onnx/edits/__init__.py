"""Edits of a live ModelProto. Each takes linear time, and decides before it changes anything."""
