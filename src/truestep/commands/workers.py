"""The options that all commands with worker processes share."""

from argparse import Namespace
from collections.abc import Sequence
from typing import TypeVar

from truestep.verify.core.pool import Pool
from truestep.verify.core.worker import Limits

Item = TypeVar("Item")


def pool(options: Namespace) -> Pool:
    limits = Limits(options.timeout, options.memory << 30)
    return Pool(options.jobs, limits, options.device)


def shard(options: Namespace, items: Sequence[Item]) -> Sequence[Item]:
    index, count = options.shard
    return items[index - 1 :: count]
