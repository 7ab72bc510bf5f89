"""The command line. It mirrors the Python API, and imports torch only when a command runs."""

import atexit
import gc
import re
import sys
import warnings

import typer

from fastrec.cli import commands, serving

app = typer.Typer(
    help="Train and serve attention-based recommenders.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    commands.demo,
    commands.inspect,
    commands.train,
    serving.evaluate,
    serving.recommend,
    serving.similar,
    serving.predict,
    serving.explain,
    commands.export,
    commands.embed,
    commands.bench,
    commands.doctor,
):
    app.command()(command)


def main() -> None:
    """A user's mistake is one line on standard error and exit status 2."""
    atexit.register(gc.freeze)  # or Python ends by searching all of torch's objects for garbage
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            status = app(sys.argv[1:] or ["--help"], prog_name="fastrec", standalone_mode=False)
    except typer.TyperException as error:
        status = _fail(error.format_message(), error)
    except (ValueError, OSError) as error:
        status = _fail(str(error), error)
    except (MemoryError, RuntimeError) as error:
        if not (
            isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error))
        ):
            raise
        status = _fail("out of memory: try a lower --batch-size, --dim or --max-len", error)
    sys.exit(status)


def _fail(message: str, error: BaseException) -> int:
    text = " ".join("; ".join([message, *getattr(error, "__notes__", [])]).split())
    print("fastrec:", "".join(c if c.isprintable() else "?" for c in text), file=sys.stderr)
    return 2
