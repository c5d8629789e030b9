"""Converts a model between float32, float16 and bfloat16.

`flow` reads the graph into steps and values, `rules` decides which steps cannot take the new type,
and `rewrite` changes the graph to match. `conversion` runs the three.
"""
