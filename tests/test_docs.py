"""The manual's Python examples and `fastrec` commands run, page by page."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from fastrec import cli

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(
    "page", sorted(p.name for p in DOCS.glob("*.md") if re.search("```(python|sh)", p.read_text()))
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M)
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            monkeypatch.setattr(sys, "argv", shlex.split(line))
            with pytest.raises(SystemExit) as exit:
                cli.main()
            assert not exit.value.code, line
