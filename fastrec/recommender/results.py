"""Metrics as people read them: the model's beside its baselines'."""

import pandas as pd

BASELINES = {"popular_": "popularity", "buy_again_": "buy again", "baseline_": "additive baseline"}


def side_by_side(metrics: dict[str, float], model: str) -> pd.DataFrame:
    """A row for each metric and a column for each ranker. Where a baseline has no figure, it is NaN."""
    columns: dict[str, dict[str, float]] = {model: {}}
    for name, value in metrics.items():
        prefix = next(filter(name.startswith, BASELINES), "")
        columns.setdefault(BASELINES.get(prefix, model), {})[name.removeprefix(prefix)] = value
    figures = {name: pd.Series(own, dtype=object) for name, own in columns.items()}  # counts stay integers
    return pd.DataFrame(figures, index=list(columns[model]))


def spelled(value: float) -> str:
    return "" if pd.isna(value) else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def beaten_by(metrics: dict[str, float], goal: str) -> str | None:
    """The best baseline, if it is at least as good as the model at `goal`."""
    theirs = {name: metrics[prefix + goal] for prefix, name in BASELINES.items() if prefix + goal in metrics}
    best = max(theirs, key=theirs.__getitem__, default=None)
    return best if best and theirs[best] >= metrics[goal] else None


def summary(metrics: dict[str, float], model: str) -> str:
    return side_by_side(metrics, model).map(spelled).to_string()
