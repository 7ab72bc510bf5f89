"""`accelerate`: turns the torch layers of any model into their drop-in replacements."""

import functools
import sys
import warnings
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fastrec.nn.attention import MultiheadAttention
from fastrec.nn.dropout import Dropout
from fastrec.nn.encoder import TransformerEncoderLayer

_OURS: dict[type[nn.Module], type[nn.Module]] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.Dropout: Dropout,
}


def accelerate[Model: nn.Module](model: Model, *, verbose: bool = False) -> Model:
    """Speeds up the MultiheadAttention, TransformerEncoderLayer and Dropout layers of `model`, in place.

    Only a layer's class changes, so it keeps its parameters, hooks, mode and every reference to it.
    verbose: prints each such layer to standard error, and whether it was changed or why not.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"accelerate takes a torch.nn.Module, got {type(model).__name__}")
    found, notes = False, []
    for name, layer in model.named_modules():
        own: Any = type(layer)
        if (stock := _stock(own)) is None:
            continue
        if obstacle := _obstacle(layer, stock):
            note = f"left, since {obstacle}"
        elif isinstance(layer, _OURS[stock]):
            found, note = True, "already accelerated"
        else:
            found, note = True, "changed"
            layer.__class__ = _OURS[stock] if own is stock else _subclass(own)
        notes.append(f"{name or 'the model'} ({own.__name__}): {note}")
    if verbose:
        print(*notes, sep="\n", file=sys.stderr)
    if not found:
        kinds = ", ".join(stock.__name__ for stock in _OURS)
        warnings.warn(
            "; ".join([f"accelerate found nothing to change: it swaps {kinds}", *notes]), stacklevel=2
        )
    return model


def _stock(own: type[nn.Module]) -> Any:
    return next((stock for stock in _OURS if issubclass(own, stock)), None)


def _obstacle(layer: nn.Module, stock: type[nn.Module]) -> str | None:
    if "forward" in vars(layer) or type(layer).forward not in (stock.forward, _OURS[stock].forward):
        return "it has its own forward"
    if parametrize.is_parametrized(layer) and not isinstance(layer, _OURS[stock]):
        return "torch.nn.utils.parametrize manages its class"
    return None


@functools.cache
def _subclass(own: Any) -> type[nn.Module]:
    """A user's subclass with our forward. It has no name to import, so it pickles as the way to make it."""

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (own,), layer.__getstate__()

    return type(own.__name__, (own, _OURS[_stock(own)]), {"__reduce_ex__": reduce})


def _blank(own: Any) -> nn.Module:
    return object.__new__(_subclass(own))
