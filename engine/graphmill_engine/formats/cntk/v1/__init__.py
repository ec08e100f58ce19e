"""CNTK's legacy model files, which BrainScript and NDL wrote and which start with "BCN"."""

from graphmill_engine.formats.cntk.v1.network import is_v1_model
from graphmill_engine.formats.cntk.v1.reading import read_v1_model

__all__ = ["is_v1_model", "read_v1_model"]
