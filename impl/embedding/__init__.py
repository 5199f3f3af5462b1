"""Embedding tables that are looked up together, and are stepped without a gradient of their size."""

from truestep.impl.embedding import averaging, replicas  # noqa: F401  They start to watch torch's wrappers.
from truestep.impl.embedding.module import TableBatchedEmbedding
from truestep.impl.embedding.optimizer import EmbeddingOptimizer

__all__ = ["EmbeddingOptimizer", "TableBatchedEmbedding"]
