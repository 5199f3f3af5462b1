"""Checks any implementation of table-batched embeddings."""

from truestep.verify.embedding.check import EmbeddingCheck

__all__ = ["EmbeddingCheck"]
