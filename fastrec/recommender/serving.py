"""A trained model with its id maps and histories."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
import torch

from fastrec import storage
from fastrec.data.log import Log
from fastrec.data.newer import Newer
from fastrec.engines.base import Engine, Trial
from fastrec.metrics.ranking import cutoffs
from fastrec.reading.log import read_like
from fastrec.reading.rows import Rows
from fastrec.reading.titles import Titles
from fastrec.recommender import folder, histories, modelfile, report
from fastrec.recommender.device import plain_torch
from fastrec.recommender.explaining import explain
from fastrec.recommender.export import export
from fastrec.recommender.lists import Lists, similar
from fastrec.recommender.output import writer
from fastrec.settings import Settings, check_choice, check_number

Ids = Iterable[Any] | int | str | Path | None  # a Path stands for the ids in that file


class Recommender:
    """What `fit` and `load` return. Many threads may use one at a time.

    metrics: what `evaluate` gives on the test part; empty if nothing was held out.
    history: a row for each epoch of training.
    """

    def __init__(
        self, engine: Engine, metrics: dict[str, float], history: pd.DataFrame, titles: Titles | None = None
    ) -> None:
        self._engine, self._trained, self.metrics, self.history = engine, engine.trained, metrics, history
        self._titles = titles

    @property
    def model(self) -> torch.nn.Module:
        return self._engine.model

    @property
    def settings(self) -> Settings:
        return self._trained.settings

    @property
    def log(self) -> Log:
        return self._engine.log

    @property
    def features(self) -> pd.DataFrame:
        """How each column of the tables and the context was typed, and how many levels it has."""
        return self._engine.features

    @plain_torch
    def evaluate(
        self,
        k: int | Sequence[int] = 10,
        negatives: int | None = None,
        *,
        exclude_seen: bool | None = None,
        source: str = "model",
        log: Any = None,
        sample: int | None = None,
        **reading: Any,
    ) -> dict[str, float]:
        """Metrics on the test part: against the whole catalogue, or against that many sampled `negatives`.

        Those of the baselines have the prefix popular_ or buy_again_. `k` may be a list.
        source: "popular" gives the metrics of recommending the most frequent items instead.
        log: a newer log, whole or only its new rows, whose new events are scored instead of the test part.
            It is read as the training log was; `reading` are options of `read_log` that differ.
        sample: score only so many users. By default all, up to 10^11 pairs of users and items.

        DUMN takes only `log`. It gives auc, user_auc, log_loss and calibration, and the same of a baseline.
        """
        check_choice("source", source, ("model", "popular"))
        ks, s = cutoffs(k), self.settings
        sample = None if sample is None else check_number("sample", sample, int, 1, 10**12)
        trial = Trial(ks if ks[1:] else ks[0], negatives, self._exclude(exclude_seen), source, sample, None)
        if log is None:
            if given := [name for name, value in reading.items() if value is not None]:
                raise ValueError(f"{given[0]}= is no option of evaluate without a newer log")
            if s.split is None:
                raise ValueError(
                    "this model was trained on all events (split=None), so none is left to test on;"
                    " pass a newer log"
                )
            if s.refit:
                raise ValueError(
                    "this model was refitted on its test events, so they would flatter it; its metrics from"
                    " before are in rec.metrics (metrics.json), or pass a newer log"
                )
            return self._engine.evaluate(trial)
        older, log = self.log, read_like(log, self._trained.form, **reading)
        filtered = max(s.min_user_events, s.min_item_events) > 1
        newer = Newer.of(log if s.model == "dumn" else log.clicks(), older, filtered)
        return self._engine.evaluate(trial._replace(newer=newer)) | newer.counts

    @plain_torch
    def predict(self, rows: Any, events: Any = None, *, time_format: str | None = None) -> np.ndarray:
        """DUMN's click probability for each of `rows`, in their order.

        rows: a DataFrame or file with the user, the item, the context and perhaps a time, named as in the
            log. A row with a time sees only what happened strictly before it.
        events: feedback that is newer than the training log, in the log's form.
        """
        return self._engine.predict(rows, events, time_format)

    def count_unknown(self, rows: Any, *, time_format: str | None = None) -> dict[str, int]:
        """How many of the users and items in `rows`, as `predict` takes them, the model does not know."""
        asked = Rows.read(rows, self._trained.form, "rows", time_format)
        users, items = self._trained.users.encode(asked.users), self._engine.rows(asked.items)
        unknown = {"unknown_users": asked.users[users < 0], "unknown_items": asked.items[items < 0]}
        return {name: len(pd.unique(ids)) for name, ids in unknown.items()}

    @plain_torch
    def recommend(
        self,
        users: Ids = None,
        *,
        histories: Mapping[Any, Iterable[Any]] | None = None,
        k: int = 10,
        exclude_seen: bool | None = None,
        candidates: Ids = None,
        exclude: Ids = None,
        context: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """The best `k` items for each user, as user_id, item_id, score, rank (from 1) and source.

        users: ids from the log; by default all. Their whole history counts, held-out events too.
        histories: instead of users, {name: item ids, oldest first}. Unknown items are skipped.
        exclude_seen: by default True, unless the log's users repeat items.
        candidates, exclude: choose among these items only, and never one of those.
        context: for DUMN, {column: value}; by default each column's most frequent value.

        Where nothing is known of a user, the most frequent items are given, with source "popular".
        The frame's `attrs` count the request's `unknown_users` and `unknown_items`.
        """
        seen = self._exclude(exclude_seen)
        return Lists.of(self._engine, users, histories, k, seen, candidates, exclude, context).frame()

    @plain_torch
    def recommend_to(
        self,
        out: folder.Where | TextIO,
        users: Ids = None,
        *,
        histories: Mapping[Any, Iterable[Any]] | None = None,
        k: int = 10,
        exclude_seen: bool | None = None,
        candidates: Ids = None,
        exclude: Ids = None,
        context: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> dict[str, int]:
        """Writes what `recommend` gives to a .parquet or .csv file, or as CSV to a stream, in bounded memory.

        The file appears whole or not at all. -> the counts of `unknown_users` and `unknown_items`.
        """
        write, seen = writer(out, overwrite), self._exclude(exclude_seen)
        lists = Lists.of(self._engine, users, histories, k, seen, candidates, exclude, context)
        if lists.names.dtype == object:  # Of mixed types, a file could round the numbers.
            lists = lists._replace(names=np.fromiter(map(str, lists.names), object))
        write(lists.pages())
        return lists.unknown

    @plain_torch
    def similar(
        self, items: Ids = None, *, k: int = 10, candidates: Ids = None, exclude: Ids = None
    ) -> pd.DataFrame:
        """The `k` nearest to each of `items`, by default all: target_item_id, item_id, score and rank.

        The score is the cosine of the model's vectors. An unknown item gets no rows; `attrs` counts those.
        """
        return similar(self._engine, items, k, candidates, exclude)

    @plain_torch
    def explain(
        self,
        user: Any = None,
        *,
        history: Iterable[Any] | None = None,
        item: Any = None,
        context: Mapping[str, Any] | None = None,
        out: folder.Where | None = None,
        overwrite: bool = False,
        components: Any = None,
        media: folder.Where | None = None,
    ) -> pd.DataFrame:
        """The model's attention for a `user` of the log or a raw `history`; with neither, its average.

        -> part, group, item_id, position (in a history, the steps back from the latest event) and weight.
        item, context: for DUMN, the candidate; by default the first that it would recommend.
            For ACF, an item adds each past item's `contribution` to its score.
        out: a .png, .svg or .pdf file to draw the weights in. ACF can draw on the `media` that were embedded.
        components, media: for ACF, where they are now, if they have moved.
        """
        return explain(self._engine, user, history, item, context, out, overwrite, components, media)

    @plain_torch
    def export(self, out: folder.Where, *, overwrite: bool = False) -> None:
        """Writes SASRec as `out`, a .onnx file, and the item id of each row as a JSON list beside it.

        The graph takes `items`, the rows of one history, oldest first, and gives the `scores` of all items.
        """
        export(self.model, self._trained.items, out, overwrite)

    @plain_torch
    def save(self, path: folder.Where, *, overwrite: bool = False, titles: Any = None) -> None:
        """Writes the run folder `path`. `titles` are for its report; by default those given to `fit`."""
        titles = self._titles if titles is None else Titles.read(titles, self._trained.form)
        run, log = folder.claim(path, overwrite), self._engine.stored
        if log is None and (run / folder.HISTORIES).exists():
            raise FileExistsError(f"{run} holds histories that this model lacks; save it in another folder")
        epochs = json.loads(self.history.to_json(orient="records", double_precision=15))
        results = json.dumps({"test": self.metrics, "epochs": epochs}, indent=1)
        writers: storage.Writers = (
            {} if log is None else {folder.HISTORIES: lambda file: histories.write(file, log)}
        )
        if self._trained.private:
            writers[folder.QUERIES] = lambda file: histories.write_private(file, self._trained)
        writers[folder.METRICS] = lambda file: file.write_text(results)
        writers[folder.MODEL] = lambda file: modelfile.write(file, self._trained, self.model.state_dict())
        storage.publish(run, writers)
        if folder.QUERIES not in writers:
            (run / folder.QUERIES).unlink(missing_ok=True)
        folder.drop_checkpoint(run)
        report.write(run, self, self._engine, titles)

    def __repr__(self) -> str:
        users, items = len(self._trained.users), len(self._trained.items)
        return f"Recommender({self.settings.model}, {users:,} users, {items:,} items)"

    def _exclude(self, exclude_seen: bool | None) -> bool:
        if exclude_seen is False and self.settings.skip_seen:
            warnings.warn(
                "this model ranks seen items too high; train with skip_seen=False to include them",
                stacklevel=4,
            )
        return self._trained.exclude_seen if exclude_seen is None else exclude_seen
