"""Embedding tables that are looked up together, and are stepped without a gradient of their size."""

from truestep.impl.embedding import replicas  # noqa: F401  It starts to watch for DistributedDataParallel.
from truestep.impl.embedding.module import TableBatchedEmbedding
from truestep.impl.embedding.optimizer import EmbeddingOptimizer

__all__ = ["EmbeddingOptimizer", "TableBatchedEmbedding"]
