"""What the training part says about its items. All is counted in runs of users, so it takes little memory."""

import torch
from torch import Tensor

from fastrec.data.log import Log
from fastrec.data.spans import Spans
from fastrec.data.split import Split

REPEATS = 0.05  # the share of repeated events from which seen items stay recommendable


def popularity(log: Log, part: Spans) -> Tensor:
    """[items]: how often each was picked in `part`. Of impressions, only the clicks count."""
    counts = torch.zeros(log.num_items, dtype=torch.int64)
    for run in part.runs():
        index = part.take(run).locate()[1]
        picks = part.values[index if log.feedback is None else index[log.feedback[index, 0]]]
        counts.index_add_(0, picks, torch.ones_like(picks))
    return counts


def users_repeat(parts: Split, num_items: int) -> bool:
    """Validation events count on their own, because a short history seldom repeats before its end."""
    distinct, valid = parts.train.count_pairs(num_items), int(parts.valid.lengths.sum())
    if distinct <= (1 - REPEATS) * parts.train.lengths.sum():
        return True
    both = parts.train._replace(ends=parts.valid.ends)
    return valid > 0 and both.count_pairs(num_items) - distinct <= (1 - REPEATS) * valid
