"""Is the step fast? Workloads, timing and the benchmark suites."""
