"""The arguments and flags that several commands take, each declared once."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_DEVICE_HELP = "cpu, numpy, cuda:N or auto, the default: a GPU, or else cpu."
_INPUT_HELP = "An .npy file, a JSON file or JSON itself. Repeats. NAME= may be left out if one input is required."
_LENGTHS_HELP = "The lengths of an input's concatenated sequences."
_OUTPUT_HELP = "A node to evaluate. Repeats. By default the model's outputs."
_PRECISION_HELP = "float32, the default, or bfloat16, to which a device may round the operands of products."

Texts = list[str] | None
Model = Annotated[Path, Argument(metavar="MODEL", help="A CNTK, ONNX or graph JSON file, or a folder with one.")]
Inputs = Annotated[Texts, Option("--input", "-i", metavar="NAME=VALUE", help=_INPUT_HELP)]
Lengths = Annotated[Texts, Option("--lengths", "-l", metavar="NAME=VALUE", help=_LENGTHS_HELP)]
Outputs = Annotated[Texts, Option("--output", "-o", metavar="NAME", help=_OUTPUT_HELP)]
Device = Annotated[str | None, Option("--device", metavar="DEVICE", help=_DEVICE_HELP)]
Threads = Annotated[int | None, Option("--threads", metavar="N", help="Cores to use. By default all of them.")]
Precision = Annotated[str | None, Option("--precision", metavar="TYPE", help=_PRECISION_HELP)]
