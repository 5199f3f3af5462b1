"""Checks of the phase tracker, the metric log and the loop."""
