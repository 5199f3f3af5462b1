"""Is the step right? An oracle, Hypothesis properties and their runner."""
