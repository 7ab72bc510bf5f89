"""The CSV of results: a line for each form of each case."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from fastrec.bench.measure import Result

FIELDS = ("table", "case", "form", "seconds", "warm_up", "bytes", "note")
ROOFLINE = "roofline"


def _cases(path: Path) -> dict[tuple[str, str], list[list[str]]]:
    cases: dict[tuple[str, str], list[list[str]]] = {}
    for table, case, *rest in csv.reader(path.read_text().splitlines()[1:] if path.exists() else []):
        cases.setdefault((table, case), []).append(rest)
    return cases


def update(path: Path, table: str, results: Iterable[Result]) -> None:
    """A case that is there already is replaced where it stands."""
    cases = _cases(path)
    for result in results:
        seconds = result.seconds | ({ROOFLINE: result.roofline} if result.roofline else {})
        lines = cases[table, result.case] = []
        for form in seconds | result.notes:
            times = (f"{each[form]:.4g}" if form in each else "" for each in (seconds, result.warm_up))
            lines.append([form, *times, str(result.memory.get(form, "")), result.notes.get(form, "")])
    with path.open("w", newline="") as file:
        lines = [[*key, *line] for key, own in cases.items() for line in own]
        csv.writer(file, lineterminator="\n").writerows([FIELDS, *lines])


def read(path: Path) -> dict[str, list[Result]]:
    """The results by table."""
    tables: dict[str, list[Result]] = defaultdict(list)
    for (table, case), lines in _cases(path).items():
        seconds = {form: float(time) for form, time, *_ in lines if time}
        roofline = seconds.pop(ROOFLINE, None)
        result = Result.of(case, seconds, {form: int(peak) for form, _, _, peak, _ in lines if peak})
        result.roofline, result.notes = roofline, {form: note for form, *_, note in lines if note}
        tables[table].append(result)
    return tables


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
