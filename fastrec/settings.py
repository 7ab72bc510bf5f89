"""Everything that decides a trained model, with its defaults, limits and presets. Loads without torch."""

import math
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self

MAX_K = 10_000
MAX_NEGATIVES = 10_000
KINDS = ("click", "unclick", "like", "dislike")  # of feedback
RECENT = (1, 4, 16, 64)  # DUMN counts each kind among this many of the latest impressions
POOLS = ("attention", "mean")  # ACF's, at either level

# Where a model's defaults differ from the fields'. Those that follow from the log are in `defaults`.
MODELS: dict[str, dict[str, Any]] = {
    "sasrec": {"heads": 4, "decay": 1.0, "ties": "shuffle", "hide_items": 0.1},
    "dumn": {
        "split": 0.1,
        "dim": 16,
        "heads": 2,
        "max_len": 30,
        "lr": 0.003,
        "patience": 2,
        "catch_up": True,
    },
    "acf": {"negatives": 4, "hide_users": 0.2, "lr": 0.03, "patience": 5, "ties": "shuffle"},
    "custom": {"ties": "shuffle"},  # a module of the caller's
}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "paper": {
        "sasrec": {
            "dim": 50, "blocks": 2, "heads": 1, "max_len": 200, "dropout": 0.2, "expansion": 1, "decay": 0.0,
            "loss": "bce", "windows": "last", "skip_seen": False, "row_updates": False, "averaging": False,
            "batch_size": 128, "lr": 0.001, "epochs": 200, "patience": 40,
            "valid_negatives": 100, "eval_every": 5,
        },
        "dumn": {
            "dim": 16, "max_len": 100, "slots": 256, "slot_width": 64, "controller": 512, "pooling": "concat",
            "matching": False, "standardise": False, "counts": False, "hide_users": 0.0, "hide_items": 0.0,
            "l2": 0.0, "catch_up": False, "row_updates": False, "averaging": False,
            "batch_size": 512, "lr": 0.005,
        },
        "acf": {
            "dim": 128, "attention_dim": 128, "leave_out": False, "negatives": 1, "recency": 0.0,
            "hide_users": 0.0, "l2": 0.002, "row_updates": False, "averaging": False,
            "batch_size": 128, "lr": 0.01, "epochs": 100,
        },
    }
}  # fmt: skip
SASREC, DUMN, ACF = ("sasrec",), ("dumn",), ("acf",)
NEXT = ("sasrec", "custom")  # the next-item models


def _setting(
    default: Any,
    text: str,
    *limits: float,
    choices: tuple[Any, ...] = (),
    of: tuple[str, ...] = tuple(MODELS),
) -> Any:
    choices = (False, True) if isinstance(default, bool) else choices
    return field(default=default, metadata={"help": text, "limits": limits, "choices": choices, "of": of})


@dataclass(frozen=True, repr=False)
class Settings:
    """A stored run that lacks a field gets the default given here, so a new one must change nothing by it."""

    model: str = _setting("sasrec", "The model.", choices=tuple(MODELS))
    split: str | float | None = _setting(
        "last", "The test part: last, a share such as 0.1, a condition such as 'time >= 2024-03-01', or none."
    )
    since: str | None = _setting(None, "Events before this time are only history, never targets.", of=DUMN)
    ties: str = _setting(
        "keep", "The order of a user's events that share a time.", choices=("shuffle", "keep"), of=NEXT + ACF
    )
    min_user_events: int = _setting(1, "Drop users with fewer events.", 1, 10**9, of=SASREC + DUMN + ACF)
    min_item_events: int = _setting(1, "Drop items with fewer events.", 1, 10**9, of=SASREC + DUMN + ACF)
    dim: int = _setting(64, "Width of the model.", 1, 4096, of=SASREC + DUMN + ACF)
    blocks: int = _setting(2, "Transformer blocks.", 1, 64, of=SASREC)
    heads: int = _setting(1, "Attention heads; must divide dim.", 1, 256, of=SASREC + DUMN)
    max_len: int = _setting(
        200, "How many of a user's latest events the model sees.", 1, 65536, of=NEXT + DUMN
    )
    dropout: float = _setting(0.2, "Dropout probability.", 0, 0.99, of=SASREC)
    expansion: int = _setting(1, "Width of a block's hidden layer, as a multiple of dim.", 1, 16, of=SASREC)
    decay: float = _setting(
        0.0, "How fast attention fades into the past; 0 for not at all.", 0, 100, of=SASREC
    )
    skip_seen: bool = _setting(False, "Leave a user's seen items out of the softmax.", of=NEXT)
    separate_output: bool = _setting(False, "Score items with embeddings of their own.", of=SASREC)
    user_embedding: bool = _setting(False, "Add a learned vector for each user.", of=SASREC)
    loss: str = _setting("bce", "The loss.", choices=("softmax", "sampled", "gbce", "bce"), of=NEXT)
    negatives: int = _setting(
        1024,
        "Negatives that a batch shares (sampled, gbce), or of a positive (acf).",
        1,
        2**16,
        of=NEXT + ACF,
    )
    sampling: str = _setting(
        "popularity", "How sampled draws them.", choices=("popularity", "uniform"), of=NEXT
    )
    windows: str = _setting(
        "any", "Train on each user's last window, or on any.", choices=("last", "any"), of=NEXT
    )
    valid_negatives: int = _setting(
        0, "Validate among this many sampled items; 0 for all.", 0, MAX_NEGATIVES, of=NEXT
    )

    self_attention: bool = _setting(True, "Self-attention within each kind of feedback.", of=DUMN)
    pooling: str = _setting("product", "What steers pooling.", choices=("product", "concat", "mean"), of=DUMN)
    purification: bool = _setting(True, "Clean implicit feedback by explicit feedback.", of=DUMN)
    memory: bool = _setting(True, "The memory network.", of=DUMN)
    slots: int = _setting(32, "Slots in a memory bank.", 1, 16384, of=DUMN)
    slot_width: int = _setting(16, "Width of a slot.", 1, 4096, of=DUMN)
    controller: int = _setting(64, "Hidden units of a bank's controller.", 1, 8192, of=DUMN)
    standardise: bool = _setting(
        True, "Standardise what the controllers see, which keeps the slots apart.", of=DUMN
    )
    gates: bool = _setting(True, "Gate the interests and the reads.", of=DUMN)
    triplet: float = _setting(0.01, "Weight of the triplet losses; 0 for none.", 0, 1000, of=DUMN)
    margin: float = _setting(0.2, "Their margin.", 0, 2, of=DUMN)
    matching: bool = _setting(
        True, "Add the products of the candidate and the interests to the score.", of=DUMN
    )
    counts: bool = _setting(True, "Tell the model how much feedback of each kind there was.", of=DUMN)
    hide_users: float = _setting(
        0.2, "Share of the user ids that a batch treats as new.", 0, 1, of=DUMN + ACF
    )
    catch_up: bool = _setting(False, "End with one pass over the validation events, the newest.", of=DUMN)
    hide_items: float = _setting(
        0.02, "The same for item ids; sasrec needs --items for it.", 0, 1, of=SASREC + DUMN
    )

    attention_dim: int = _setting(32, "Hidden units of the two attention networks.", 1, 4096, of=ACF)
    item_pool: str = _setting("attention", "How a history is pooled.", choices=POOLS, of=ACF)
    component_pool: str = _setting("attention", "How an item's components are pooled.", choices=POOLS, of=ACF)
    leave_out: bool = _setting(True, "Take each positive out of the history that predicts it.", of=ACF)
    recency: float = _setting(1.0, "How much more a user's later events weigh; 0 for alike.", 0, 4, of=ACF)
    l2: float = _setting(0.02, "Weight of the embeddings' squared norms in the loss.", 0, 1000, of=DUMN + ACF)

    row_updates: bool = _setting(False, "Update only the embeddings that a batch touches.")
    batch_size: int = _setting(128, "Users in a batch, or impressions for DUMN.", 1, 2**20)
    lr: float = _setting(0.003, "Adam's learning rate.", 0, 1e30)
    averaging: bool = _setting(True, "Keep a running average of the weights.")
    epochs: int = _setting(200, "The most passes over the log.", 1, 10**6)
    eval_every: int = _setting(1, "Epochs between validations.", 1, 10**6)
    patience: int = _setting(40, "Stop after this many epochs without a better validation score.", 1, 10**6)
    refit: bool = _setting(False, "After the test, also train on the held-out events.")
    seed: int = _setting(0, "Seed of the weights, batches and dropout.", 0, 2**63 - 1)

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if limits := setting.metadata["limits"]:
                object.__setattr__(self, name, check_number(name, value, type(setting.default), *limits))
            elif choices := setting.metadata["choices"]:
                check_choice(name, value, choices)
                object.__setattr__(self, name, choices[choices.index(value)])  # not NumPy's kind of it
        object.__setattr__(self, "split", _split(self.split))
        object.__setattr__(self, "since", None if self.since is None else str(self.since))
        if self.dim % self.heads:
            raise ValueError(f"dim ({self.dim}) must be a multiple of heads ({self.heads})")

    @classmethod
    def resolve(cls, preset: str | None, suggested: dict[str, Any] | None = None, /, **given: Any) -> Self:
        """What is given, else the preset's value, else what the log suggests, else the model's default."""
        check_choice("preset", preset, (None, *PRESETS))
        own = cls(model := given.get("model", "sasrec")).own()
        for name in given:
            check_choice(f"a setting of {model}", name, tuple(own))
        of_preset = PRESETS[preset].get(model, {}) if preset else {}
        chosen = MODELS[model] | (suggested or {}) | of_preset | given
        if "heads" not in given and "heads" in chosen and isinstance(chosen.get("dim"), Integral):
            chosen["heads"] = math.gcd(chosen["heads"], chosen["dim"])  # so that any width will do
        return cls(**chosen)

    def own(self) -> dict[str, Any]:
        """The settings that this model has."""
        return {s.name: getattr(self, s.name) for s in fields(self) if self.model in s.metadata["of"]}

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in self.own().items())})"


def _split(value: Any) -> str | float | None:
    if value is None or (isinstance(value, str) and (value == "last" or set(value) & set("<=>"))):
        return value and str(value)
    if isinstance(value, Real) and 0 < float(value) < 1:
        return float(value)
    raise ValueError(
        "split must be 'last', a share between 0 and 1, a condition such as 'time >= 2024-03-01', or None;"
        f" got {value!r}"
    )


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    """`value` as a plain `kind`, which is int or float."""
    right_kind = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not (right_kind and low <= value <= high):
        what = "a whole number" if kind is int else "a number"
        raise ValueError(f"{name} must be {what} from {low:,} to {high:,}; got {value!r}")
    return kind(value)
