"""The Python API: fit, load, evaluate, recommend."""

from fastrec.recommender.fitting import fit
from fastrec.recommender.loading import load
from fastrec.recommender.serving import Recommender

__all__ = ["Recommender", "fit", "load"]
