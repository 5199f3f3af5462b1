"""Checks the backward helpers against eager autograd, finite differences and eager training."""
