"""The relations that stand for each property."""
