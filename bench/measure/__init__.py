"""The harness that checks a contender and then times it, with its memory and the streaming limit."""
