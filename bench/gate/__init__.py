"""The regression gate: two revisions are built, and their benchmarks are measured in pairs."""
