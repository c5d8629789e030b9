"""`map` in a graph: one `map_impl` operator, whose body is a subgraph."""
