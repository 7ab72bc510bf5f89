"""What differs between the models, from a log to answers. Each has an engine; the rest is written once."""

from fastrec.engines.acf import ACFEngine
from fastrec.engines.base import Engine
from fastrec.engines.dumn import DUMNEngine
from fastrec.engines.sasrec import CustomEngine, SASRecEngine

ENGINES: dict[str, type[Engine]] = {
    "sasrec": SASRecEngine,
    "dumn": DUMNEngine,
    "acf": ACFEngine,
    "custom": CustomEngine,
}
