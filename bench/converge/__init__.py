"""Trains a model once for each back end, and says whether the loss curves diverge."""
