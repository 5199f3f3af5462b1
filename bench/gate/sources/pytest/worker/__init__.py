"""Runs in the project's environment, which has pytest but no truestep. Its Python may be 3.8."""
