"""The regression gate: asv builds two revisions, and their benchmarks are measured in pairs."""
