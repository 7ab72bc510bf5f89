"""The losses against their definitions, and the optimiser."""

import math

import pytest
import torch
import torch.nn.functional as F

from fastrec.data.negatives import shared
from fastrec.defaults import suggest
from fastrec.models import losses
from fastrec.train.adam import Adam
from fastrec.train.average import Average
from tests.logs import DEVICES


def case():
    return torch.randn(30, 8), torch.randn(12, 8) / 2, torch.randint(12, (30,))


def test_sampled_softmax_tends_to_the_whole_one():
    inputs, drawn = case(), shared(torch.arange(1, 13), 50_000)(0, 0, None, None)
    whole = losses.softmax(*inputs, sparse=False).item()
    assert losses.sampled(*inputs, *drawn, sparse=False).item() == pytest.approx(whole, abs=0.01)


def test_sampled_and_gbce_token_by_token():
    states, table, targets = case()
    drawn = negatives, _, expected = shared(torch.arange(1, 13), 9)(0, 0, None, None)
    assert len(negatives.unique()) < 9 and torch.isin(targets, negatives).any()
    alpha, sampled, gbce = 9 / 11, 0, 0
    beta = alpha * (0.75 * (1 - 1 / alpha) + 1 / alpha)
    for scores, target in zip(states @ table.T, targets, strict=True):
        others = negatives != target
        corrected = (scores[negatives] - expected.log())[others]
        sampled -= torch.cat([scores[target, None], corrected]).log_softmax(0)[0] / 30
        scores = scores + math.log(beta / 9)
        gbce -= (
            (scores[target].sigmoid() ** beta).log() + F.logsigmoid(-scores[negatives][others]).sum()
        ) / 300
    torch.testing.assert_close(losses.sampled(states, table, targets, *drawn, sparse=False), sampled)
    torch.testing.assert_close(losses.gbce(states, table, targets, *drawn, sparse=False), gbce)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(9, 4), (700, 50), (3, 5001)])
@pytest.mark.parametrize("sparse", [False, True])
def test_adam_is_torchs(device, shape, sparse):
    """Also from a gradient by rows, and for a number, an empty tensor and one that is not contiguous."""
    starts = [torch.randn(shape), torch.randn(()), torch.randn(0, 3), torch.randn(3, 5).T]
    ours, theirs = ([x.to(device, copy=True).requires_grad_() for x in starts] for _ in range(2))
    optimizers = Adam(ours, 0.1, dense=ours[:1]), torch.optim.Adam(theirs, 0.1, betas=(0.9, 0.98))
    for ids in torch.randint(shape[0], (5, 2 + shape[0] // 2), device=device):
        optimizers[1].zero_grad()
        for (table, *others), optimizer in zip((ours, theirs), optimizers, strict=True):
            rows = F.embedding(ids, table, sparse=sparse and table is ours[0])
            sum(x.exp().sum() for x in (rows, *others)).backward()
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("device", DEVICES)
def test_rows_move_by_two_numbers_of_state_each(device):
    ours = torch.randn(9, 4, device=device).requires_grad_()
    optimizer, expected, squares = Adam([ours], 0.1), ours.detach().double(), [0] * 9
    uses = [0] * 9
    for ids in torch.randint(8, (5, 6), device=device):
        F.embedding(ids, ours, sparse=True).pow(2).sum().backward()
        optimizer.step()
        for row, count in enumerate(ids.bincount().tolist()):
            if count:
                uses[row] += 1
                grad = 2 * count * expected[row]
                squares[row] = 0.98 * squares[row] + 0.02 * grad.square().mean()
                expected[row] -= 0.1 * grad / (squares[row] / (1 - 0.98 ** uses[row])).sqrt()
    torch.testing.assert_close(ours, expected.float())
    assert sum(x.numel() for x in optimizer.state[0]) == 9 * 2


def test_the_average_stands_in_only_for_a_while():
    weight, seen = torch.zeros(1), []
    average = Average([weight])
    for value in (4, 8):
        weight.fill_(value)
        average.add()
        with average.applied():
            seen.append(weight.item())
        assert weight.item() == value
    assert seen == [4, 7]


def test_a_large_catalogue_gets_a_step_that_does_not_grow_with_it():
    small, large = (suggest(10**5, items, 10**7, 10**6, True) for items in (1000, 10**6))
    assert (small["loss"], small["row_updates"]) == ("softmax", False)
    assert (large["loss"], large["row_updates"]) == ("sampled", True)
