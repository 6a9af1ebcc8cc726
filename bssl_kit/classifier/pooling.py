"""Make values safe to summarise in a saved file, which must give away no row's cell."""

import numpy as np

from bssl_kit.classifier.columns import MIN_GROUP
from bssl_ref import Array


def split_rare(cells: Array) -> tuple[Array, Array]:
    """The cells whose value MIN_GROUP rows share, and the others. Both are sorted."""
    values, counts = np.unique(cells, return_counts=True)
    is_common = np.repeat(counts >= MIN_GROUP, counts)
    cells = np.repeat(values, counts)
    return cells[is_common], cells[~is_common]


def pooled(cells: Array, group_size: int = MIN_GROUP) -> Array:
    """The cells, with each rare one replaced by the mean of its group of neighbours in size.

    This is microaggregation. Every value left stands for group_size rows or more, and so does
    any statistic of them, even the median or the maximum. Too few for a group are left out.
    """
    common, rare = split_rare(cells)
    n_groups = len(rare) // group_size
    if n_groups == 0:
        return common
    group = np.arange(len(rare)) * n_groups // len(rare)
    means = np.bincount(group, weights=rare / np.bincount(group)[group])
    return np.concatenate([common, means[group]])
