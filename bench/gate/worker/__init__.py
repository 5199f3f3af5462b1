"""The gate's end in a project's environment, which has no truestep. Its Python may be 3.8."""
