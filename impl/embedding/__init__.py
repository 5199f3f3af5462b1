"""Embedding tables that are looked up together, with the optimizer's step fused into the backward pass."""

from truestep.impl.embedding.module import TableBatchedEmbedding

__all__ = ["TableBatchedEmbedding"]
