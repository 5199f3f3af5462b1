"""What a step does before any kernel runs: its plan, its scalar state and the checks of its operands."""
