"""Tests that use pytest-benchmark's `benchmark` fixture, as a source of benchmarks."""
