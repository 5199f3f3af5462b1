"""Checks each step of the built-in optimizers against the oracle, the loop and torch.optim."""
