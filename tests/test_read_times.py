"""Times: read exactly, in one way for a whole column, and never guessed."""

import datetime as dt

import pandas as pd
import pytest

import fastrec
from fastrec.reading.log import read_log

MOMENTS = pd.to_datetime(["2023-12-31 23:05", "2024-01-02 09:30", "2024-02-01 13:00"])


def times(values, **options):
    return read_log(pd.DataFrame({"user": 1, "item": 1, "time": values}), **options).to_frame().time.tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M:%S UTC",
        " %Y-%m-%d %H:%M ",
        "%Y-%m-%d %I:%M %p",
        "%Y/%m/%d %H:%M:%S",
        "%d/%m/%Y %H:%M",
        "%d-%m-%Y %H:%M:%S.%f",
        "%d.%m.%y, %H:%M",
        "%m/%d/%Y %I:%M:%S %p",
        " %m/%d/%y  %H:%M ",
        "%d %b %Y %H:%M",
        "%B %d, %Y %I:%M %p",
    ],
)
def test_spellings(spelling):
    assert times(MOMENTS[::-1].strftime(spelling)) == list(MOMENTS)


def test_zones_are_compared_in_utc():
    spelled = ["2024-01-02T09:30:00", "2024-01-01T01:05:00+02:00", "2024-02-01T08:00-05"]
    assert times(spelled) == list(MOMENTS)
    assert times(["2024-02-01 08:00:00 -0500"]) == [MOMENTS[2]]
    assert times(MOMENTS.tz_localize("UTC").tz_convert("Asia/Tokyo")) == list(MOMENTS)


@pytest.mark.parametrize(
    "values",
    [
        [2**62, 2**62 + 1],
        [-1.5, -0.25, 1.25, 1.4, 1700000000.001],
        [pd.Timestamp(1_700_000_000_000_000_001), pd.Timestamp(1_700_000_000_000_000_002)],
        [pd.Timestamp("2024-01-01"), pd.Timestamp("2024-01-01 00:00:00.000001")],
    ],
)
def test_times_keep_all_their_bits(values, tmp_path):
    assert times(values[::-1]) == values
    pd.DataFrame({"user": 1, "item": 1, "time": values[::-1]}).to_csv(tmp_path / "log.csv")
    assert read_log(tmp_path / "log.csv").to_frame().time.tolist() == values


def test_a_zone_does_not_cost_nanoseconds():
    assert times(pd.to_datetime([1], utc=True)) == [pd.Timestamp(1)]


def test_a_fraction_far_into_a_file_is_not_rounded(tmp_path):
    (tmp_path / "log.csv").write_text("user,item,time\n" + "1,1,2\n" * 300 + "1,1,1.6\n")
    assert read_log(tmp_path / "log.csv").to_frame().time[0] == 1.6


def test_equal_times_are_equal_however_they_are_spelled():
    assert times(["5", "5.0", " 05"]) == [5, 5, 5]
    assert times([dt.date(2024, 1, 2), "2024-01-02T00:00"]) == [pd.Timestamp("2024-01-02")] * 2


def test_day_and_month_are_never_guessed():
    values = ["01/01/2024", "01/02/2024"]
    with pytest.raises(
        ValueError, match="'01/02/2024' is ambiguous: pass time_format='%d/%m/%Y' or '%m/%d/%Y'"
    ):
        times(values)
    assert times(values, time_format="%m/%d/%Y")[1] == pd.Timestamp("2024-01-02")
    assert times(values * 500 + ["13/03/2024"])[-2] == pd.Timestamp("2024-02-01")


def test_a_format_applies_to_integers_too():
    assert times([13012024, 31122023], time_format="%d%m%Y")[0] == pd.Timestamp("2023-12-31")


@pytest.mark.parametrize(
    ("values", "time_format", "message"),
    [
        (["13/01/2024", "01/13/2024"], None, "row 1 .*'01/13/2024' like those before it"),
        (["2024-01-31", "2024-02-30"], None, "row 1 .*'2024-02-30'"),
        (["2024-01-31", "infinity"], None, "row 1 .*'infinity'"),
        (["2024-01-31", "1700000000"], None, "row 1 .*'1700000000'"),
        (["2024-01-31", "2024-01-31 25:00:00"], None, "row 1 "),
        (["2024-01-31", "01/02/24 10:00:00.5"], None, "row 1 "),
        (["1", "nan"], None, "row 1 .*'nan'"),
        (["24-01-15"], None, "ambiguous"),
        (["10:30"], None, "cannot read the time '10:30': pass time_format="),
        (["2024-01-31"], "%d/%m/%Y", "does not fit time_format"),
        (["2024-01-31"], "%Q", "is not a format"),
        (pd.to_datetime(["2024-01-31", None]), None, "row 1 .*missing"),
        ([True, False], None, "not numbers or dates"),
        ([2**63], None, "does not fit"),
    ],
)
def test_bad_times(values, time_format, message):
    with pytest.raises(ValueError, match=message):
        times(values, time_format=time_format)


@pytest.mark.parametrize("name", ["view_time", "visittime"])
def test_a_duration_is_not_taken_for_the_time(name):
    frame = pd.DataFrame({"user": 1, "item": [7, 8, 9], name: [30, 5, 12]})
    with pytest.raises(ValueError, match="time=False"):
        read_log(frame)
    frame[name] += 1_700_000_000
    assert read_log(frame).to_frame().item_id.tolist() == [8, 9, 7]


def test_seconds_among_milliseconds_are_refused_but_a_stored_run_opens(tmp_path, monkeypatch):
    frame = pd.DataFrame({"user": 1, "item": [1, 2, 3], "time": [1705311000123, 1705312000, 1705313000]})
    with pytest.raises(ValueError, match="mix seconds, such as 1705312000, and milliseconds"):
        fastrec.read_log(frame)
    with monkeypatch.context() as earlier:
        earlier.setattr("fastrec.reading.log.check_unit", lambda *_: None)
        fastrec.fit(frame, split=None, epochs=1, progress=False, out=tmp_path)
    assert fastrec.load(tmp_path).log.num_events == 3
