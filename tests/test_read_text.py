"""Text files as people save them: the same events, or a message that names the cause."""

import gzip

import pytest

from fastrec.reading.log import read_log

CLEAN = "user,item,rating,time\n2,30,5,881250950\n1,10,3,881250951\n1,20,4,881250949\n"
BARE = CLEAN.partition("\n")[2]
EVENTS = [["1", "20", 881250949], ["1", "10", 881250951], ["2", "30", 881250950]]
LONG = "user,item,time\n" + "1,2,3\n" * 5000

SAVED = {
    "clean": lambda text, sep: text,
    "bom": lambda text, sep: "\ufeff" + text,
    "crlf": lambda text, sep: text.replace("\n", "\r\n"),
    "cr": lambda text, sep: text.replace("\n", "\r"),
    "mixed line ends": lambda text, sep: text.replace("\n", "\r\n", 2),
    "no last line end": lambda text, sep: text.rstrip(),
    "blank lines": lambda text, sep: "\n" + text.replace("\n", "\n\n \t\n"),
    "empty rows": lambda text, sep: text.replace("\n", f"\n{sep * 3}\n"),
    "stray spaces": lambda text, sep: " " + text.replace(sep, f" {sep} ").replace("\n", " \n "),
    "trailing separator": lambda text, sep: text.replace("\n", f"{sep}\n"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, name="log.txt", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_log(tmp_path / name, **options).to_frame().to_numpy().tolist()

    return read


@pytest.mark.parametrize("sep", [",", ";", "\t", "::", " ", "|"])
@pytest.mark.parametrize("how", SAVED)
def test_ordinary_ways_to_save(read, how, sep):
    for text in (CLEAN, BARE):
        assert read(SAVED[how](text.replace(",", sep), sep)) == EVENTS


@pytest.mark.parametrize(
    "title",
    ["Sales by user and item\n\n", "Sales,,,\n,,,\n", "Sales, 2024\r\n", '"Two\nlines"\n', '5" disks\n'],
)
def test_a_title_above_the_header(read, title):
    assert read(title + CLEAN) == EVENTS
    assert read(title + "wer,was,note,wann\n" + BARE, user="wer", item="was", time="wann") == EVENTS


def test_quoted_fields(read):
    text = '"user","item","a\nnote"\n"Doe, J.","5"" disk","two\nlines"\n"", "", ""\n"Doe, J.", "a,b",\n'
    assert read(text) == [["Doe, J.", '5" disk'], ["Doe, J.", "a,b"]]
    assert read('user item\n"J  Doe"   x\n') == [["J  Doe", "x"]]


def test_separators_inside_values_do_not_mislead(read):
    assert read("a b;x,y\na b;x,z\n") == [["a b", "x,y"], ["a b", "x,z"]]
    assert read("user,item,tags\nu,x,a;b|c\nu,y,d;e|f\n") == [["u", "x"], ["u", "y"]]
    assert read("user~item\nu~x\n", sep="~") == [["u", "x"]]


def test_gzip(read):
    assert read(gzip.compress(CLEAN.encode()), "log.csv.gz") == EVENTS
    assert read(gzip.compress((CLEAN + "  \n").encode()), "log.csv.gz") == EVENTS


@pytest.mark.parametrize("cut", [4, 20, 20_000])
def test_a_truncated_gzip_file_is_refused(read, cut):
    data = gzip.compress("".join(f"{i} {i}\n" for i in range(50_000)).encode())
    with pytest.raises(ValueError, match="damaged"):
        read(data[:-cut], "log.gz")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_must_be_named(read, encoding):
    data = (LONG + "1,€é,4\n").encode(encoding)
    assert read(data, encoding=encoding)[-1] == ["1", "€é", 4]
    with pytest.raises(ValueError, match="encoding="):
        read(data)


def test_without_a_header(read):
    assert read("1 20\n1 10\n") == [["1", "20"], ["1", "10"]]
    assert read("u1,i20\nu1,i3\n") == [["u1", "i20"], ["u1", "i3"]]
    assert read("1 20 881250951\n1 10 881250949\n") == [["1", "10", 881250949], ["1", "20", 881250951]]
    assert read("1,20,5\n1,10,3\n", user=0, item=1) == [["1", "20"], ["1", "10"]]
    assert read("1,20,5\n1,10,3\n", time=False) == [["1", "20"], ["1", "10"]]
    assert read("1,20,5\n1,10,3\n", time=2) == [["1", "10", 3], ["1", "20", 5]]
    assert read("1::20::5::300\n1::10::3::100\n") == [["1", "10", 100], ["1", "20", 300]]
    assert read("tea,ann\njam,bob\n", user="1", item="0") == [["ann", "tea"], ["bob", "jam"]]


def test_a_glob_is_read_in_the_order_of_its_names(read, tmp_path):
    read("user,item\nu,y\n  \n", "b.csv")
    read("user,item\nu,z\n", "a.csv")
    assert read_log(tmp_path / "*.csv").to_frame().item_id.tolist() == ["z", "y"]
    (tmp_path / "c.csv").write_text("user,item\nu,x\nu,\n")
    with pytest.raises(ValueError, match=r"c\.csv, line 3: the item"):
        read_log(tmp_path / "*.csv")
    read("item,user\nx,u\n", "c.csv")
    with pytest.raises(ValueError, match=r"c\.csv does not have the same header"):
        read_log(tmp_path / "*.csv")


def test_a_name_that_looks_like_a_glob_is_a_name(read):
    read("user,item\nu,other\n", "it's 1.csv")
    assert read(CLEAN, "it's [1].csv") == EVENTS


FAULTS = [
    ("user,item\n,1\n,2\n", "line 2: the user id is missing; remove"),
    (LONG + "1,2\n", "line 5002: expected 3 fields, found 2"),
    (LONG + "1,2,3,4\n1,2,3\n", "line 5002: expected 3 fields, found 4"),
    (LONG + "\n,,\n ,2,3\n", "line 5004: the user id is missing"),
    (LONG + "1,2,soon\n", "line 5002: cannot read the time 'soon'"),
    (LONG + "user,item,time\n", "line 5002: the header appears again"),
    (LONG + '1,"2,3\n1,2,3\n', "line 5002: "),
    ('user,item,note\n1,2,"open\n1,3,x\n1,4,y\n', "line 2: .*quote"),
    ('user,item,note\n1,2,x\n1,3,"a" b\n1,4,y\n', "line 3: .*quote"),
    ("user,item,note\n" + "1,2,x\n" * 300 + "1,2\n", "line 302: expected 3 fields"),
    ('Title\n\nuser,item,note\n1,2,"a\nb"\n1,,c\n', "line 6: the item id is missing"),
    ("user,item\n1,2,3\n1,4,5\n", "line 2: expected 2 fields, found 3"),
    ("1\n1 2\n1 3\n", "line 1: expected 2 fields, found 1"),
    ("1 2\n1 \n1 3\n", "line 2: expected 2 fields, found 1"),
    ("1,20,5\n1,10,3\n", "3 columns without a header are ambiguous"),
    ("9,1,200,881250949\n9,1,100,881250950\n", "4 columns without a header are ambiguous"),
    ("wer,was\n1,2\n", "no user column among 'wer', 'was'"),
    ("ann,tea\nbob,jam\n", "position .* if there is no header"),
    ("user,item,wann\n1,2,2024-01-31\n", "time could be in 'wann'"),
    ("user,item\n1," + "x" * 3_000_000, "line 2: longer than the limit of 2,000,000"),
    ("1,2\nuser,item\n1,3\n", "line 1: an event stands above the header"),
    (LONG + "1,2," + "3" * 3_000_000, "line 5002: longer than the limit"),
    ("1\n2\n", "only one column"),
    (" \n\n", "is empty"),
    ('[{"user": 1, "item": 2}]\n', "is JSON"),
]


@pytest.mark.parametrize(("text", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_one_line_that_names_the_place(read, text, message):
    with pytest.raises(ValueError, match=message) as caught:
        read(text)
    assert str(caught.value).count("log.txt") == 1
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("options", [{"sep": ""}, {"sep": '"'}, {"sep": 9}, {"encoding": "klingon"}])
def test_bad_options(read, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        read(CLEAN, **options)
