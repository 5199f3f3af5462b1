"""From a rule to source code: the graph, tracing, scalar terms and code generation."""
