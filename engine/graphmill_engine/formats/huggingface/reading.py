"""From a Hugging Face folder to a Graph."""

from collections.abc import Callable

from graphmill_engine.formats.huggingface.assembly import Assembly, LoadOnnx
from graphmill_engine.formats.huggingface.encoders import build_encoder
from graphmill_engine.formats.huggingface.files import ModelFiles
from graphmill_engine.formats.huggingface.generators import build_generator
from graphmill_engine.graph.graph import Graph
from graphmill_engine.support.limits import Limits

_KINDS: tuple[Callable[[Assembly], Graph | None], ...] = (
    # Each gives the folder's graph, or None, before it has added a node, if the model is of another kind.
    build_generator,
    build_encoder,
)


def read_folder(files: ModelFiles, limits: Limits, load_onnx: LoadOnnx) -> Graph:
    """A model that takes neither text, pictures nor sound is just its ONNX file."""
    assembly = Assembly(files, limits, load_onnx)
    for build in _KINDS:
        if graph := build(assembly):
            return graph
    return assembly.model()
