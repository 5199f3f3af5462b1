"""A project's asv benchmarks, built and called as asv would."""
