"""Works out a data file's format from its content."""

import io
import re
import struct
from pathlib import PurePosixPath
from typing import Any

from graphmill_engine.core.node import STRING
from graphmill_engine.data.readers.binary import CBF_MAGIC, FILE_MAGIC, UNFINISHED_MAGIC
from graphmill_engine.data.readers.htk import BINARY_MLF_STARTS
from graphmill_engine.data.readers.kaldi import BINARY_START, plain_path
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.readers.table_cells import is_number
from graphmill_engine.data.text import as_text
from graphmill_engine.support.errors import DataError, listing

_MAGICS = {
    CBF_MAGIC: "cbf",
    **dict.fromkeys(BINARY_MLF_STARTS, "mlf"),
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "npz",
    struct.pack("<H", FILE_MAGIC): "binary",
    struct.pack("<H", UNFINISHED_MAGIC): "binary",
}
_PICTURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF.{4}WEBP|BM.{4}\0{4}|P[56]\n", re.DOTALL)
# The first pattern that most of the first lines match decides. Each is tried on a line's first 400 characters.
_LINES = {
    "ctf": r"(\d+\s*)?\|[^\s\d|.+-]",
    "htk": r".*\[\s*\d+\s*,\s*\d+\s*\]$|.*\.(htk|mfcc?|plp|fbank|fea)\"?$",
    "lattice": r"[^=]+=[^\[]*\[\d+\]$|.*\.toc$",
    "image": r".*\.(jpe?g|png|bmp|gif|tiff?|webp|p[bgp]m)\"?(\s+\d+)?$",
    "base64_image": r"(\S+\s+){0,2}(/9j/|iVBOR|Qk|R0lGO|SUkq|TU0A|UklGR)[\w+/]{30}",
    "libsvm": r"([-+.\deE]+\s+)?(qid:\d+\s+)?\d+:[-+.\deE]+(\s|$)",
    "kaldi_labels": r"\S+\s+\[\s*\d+\s+\S+(\s+\d+\s+\S+)*\s*\]\s*\[",
    "kaldi_scp": r"\S+\s+(.*[a-zA-Z_].*:\d+$|.*\s\|$|.*\.ark$)",
}


def _kind(name: str, source: Source) -> str | None:
    if source.folder(name):
        return "pictures"
    with source.open(name) as file:
        start = file.read(1 << 16)
    if _PICTURE.match(start):
        return "pictures"
    for magic, kind in _MAGICS.items():
        if start.startswith(magic):
            return kind
    if found := BINARY_START.match(start):
        return "kaldi_labels" if start[found.end() :].startswith(b"\4") else "kaldi"
    text = as_text(io.BytesIO(start)).read()
    if "\0" in text:
        return None
    if STRING in source.hints.columns.values() and not source.hints.takes_files:  # Free text could pass for any format.
        return "csv"
    lines = [line.strip()[:400] for line in text.split("\n") if line.strip()][:20]
    if lines[:1] == ["#!MLF!#"]:
        return "mlf"
    if not (lines := [line for line in lines if not line.startswith("#")]):
        return "csv"
    if re.fullmatch(r"\S+\s+\[", lines[0]):
        return "kaldi"
    for kind, pattern in _LINES.items():
        if 2 * sum(re.match(pattern, line) is not None for line in lines) >= len(lines):
            return kind
    has_numbers = any(is_number(cell) for line in lines for cell in re.split(r'[\s,;|"]', line))
    return "csv" if has_numbers or re.search(r"\w[,;]\w", lines[0]) else None


def detect(name: str, source: Source, find_state_list: bool = True) -> dict[str, Any]:
    """The type of reader for a file, and any options that follow from its content or its neighbours."""
    if re.match(r"(ark|scp)(,\w+)*:", name):
        plain_path(name)
        return {"type": "kaldi"}
    kind = _kind(name, source)
    if kind is None:
        raise DataError(
            f"{name}: the format cannot be told from the content. LibSVM binary, SparsePC, LMSequence and LUSequence "
            "files need a reader's 'type', and HTK feature files an SCP file that lists them."
        )
    if kind == "kaldi_scp":
        return {"type": "kaldi", "scp": name}
    if kind == "mlf" and find_state_list and len(lists := sorted(source.resolve(name).parent.glob("*.list"))) == 1:
        return {"type": kind, "state_list": str(PurePosixPath(name.replace("\\", "/")).with_name(lists[0].name))}
    return {"type": kind}


def main_files(names: list[str], source: Source) -> list[str]:
    """Among the files of an upload, the one with the features, and then the one with their labels if there is one."""
    kinds: dict[str | None, list[str]] = {}
    for name in names:
        source.cancellation.check()
        path = PurePosixPath(name)
        if not path.name.startswith(".") and path.suffix not in (".list", ".counts", ".zip", ".xml", ".md"):
            kinds.setdefault(_kind(name, source), []).append(name)
    # An index goes before the archives that it lists, and a table last, since any list of numbers looks like one.
    for group in (
        ["htk", "kaldi_scp", "image", "base64_image"],
        ["ctf", "cbf", "binary", "kaldi", "libsvm", "npy", "npz"],
        ["csv"],
    ):
        found = [name for kind in group for name in kinds.get(kind, [])]
        labels = [*kinds.get("mlf", []), *kinds.get("kaldi_labels", [])]
        if len(found) > 1 or (found and len(labels) > 1):
            raise DataError(
                f"The zip has several data files: {listing(found + labels)}. Say which to read in 'readers'."
            )
        if found:
            return found + labels
    if "pictures" in kinds:
        return ["."]
    raise DataError(f"The zip has no data file that can be told by its content, only {listing(names)}. Give 'readers'.")
