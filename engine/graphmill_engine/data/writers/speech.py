"""HTK files and Kaldi archives."""

import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import PurePath, PureWindowsPath
from typing import IO

import numpy as np

from graphmill_engine.data.blocks import Array, Block, to_float
from graphmill_engine.data.cntk_names import logger
from graphmill_engine.data.config import Config
from graphmill_engine.data.readers.htk import FRAME_PERIOD
from graphmill_engine.data.readers.kaldi import BINARY_MARK, plain_path
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.text import encoded
from graphmill_engine.data.writers.staging import StagedFiles
from graphmill_engine.data.writers.values import as_matrix, as_texts, only_output
from graphmill_engine.support.errors import DataError

HTK_USER_KIND = 9
_FLOAT32 = np.dtype(np.float32)


def _listed(name: str, output: StagedFiles) -> Callable[[], str]:
    """Gives the lines of an output SCP file in turn."""
    lines = Source(output.root).lines(name)

    def following() -> str:
        if (line := next(lines, None)) is None:
            raise DataError(f"{name}: there are more sequences than it has paths.")
        return line[1].replace("\\", "/")

    return following


def _htk_file(frames: Array) -> bytes:
    if not len(frames):
        raise DataError("An HTK file has at least one frame, but a sequence has no steps. Use .jsonl or .npz.")
    if frames.shape[1] * 4 > 0xFFFF:
        raise DataError(f"An HTK frame has at most 16383 values, but the output has {frames.shape[1]}.")
    header = struct.pack(">iiHH", len(frames), FRAME_PERIOD, frames.shape[1] * 4, HTK_USER_KIND)
    return header + to_float(frames, _FLOAT32).astype(">f4").tobytes()


def write_htk(blocks: Iterator[Block], config: Config, output: StagedFiles) -> None:
    """One file for each utterance and output: at the paths that `scp` lists, or else in a folder beside `file`."""
    config.allow("file", "scp", "streams")
    lists = {name: _listed(options.path("scp"), output) for name, options in config.streams("scp").items()}
    shared = _listed(config.path("scp"), output) if "scp" in config else None
    indexes: dict[str, tuple[PurePath, IO[bytes]]] = {}
    with ExitStack() as stack:
        for position, (key, streams) in enumerate(record for block in blocks for record in block.records()):
            if shared:
                only_output(streams, config)
            for name, rows in streams.items():
                if following := lists.get(name, shared):
                    path = following()
                else:
                    if name not in indexes:
                        index = PurePath(config.path("file"))
                        suffix = "." + re.sub(r"\W", "_", name) if len(streams) > 1 else ""
                        index = index.parent / f"{index.stem}{suffix}.scp"
                        indexes[name] = index, stack.enter_context(output.create(str(index)))
                    # Keys come from the data, so files are named by position. CNTK reads '...' as the SCP's folder.
                    index, file = indexes[name]
                    member = f"{index.stem}/{position}.htk"
                    path, logical = str(index.parent / member), re.sub(r"[\s=\[\]]", "_", key)
                    file.write(encoded(f"{logical}.htk=.../{member}[0,{len(rows) - 1}]\n"))
                with output.create(path, make_folder=True) as file:
                    file.write(_htk_file(as_matrix(rows)))


def write_kaldi(blocks: Iterator[Block], config: Config, output: StagedFiles) -> None:
    """One archive, `file`; or one for each line of `scp`. With both, the lines of `scp` give the keys."""
    config.allow("file", "kaldicmd", "scp", "overflow_value")
    following = _listed(config.path("scp"), output) if "scp" in config else None
    single = "file" in config or "kaldicmd" in config or not following
    specifier = config.path("file", "kaldicmd") if single else ""
    if re.match(r"(\w+,)*scp[,:]", specifier):
        raise DataError(f"Only an archive can be written, as in 'ark:out.ark', but the specifier is {specifier!r}.")
    as_text, limit, replaced = re.match(r"ark(,\w+)*,t[,:]", specifier), config.get("overflow_value", math.inf), 0
    with ExitStack() as stack:
        archive = stack.enter_context(output.create(plain_path(specifier))) if single else None
        for key, streams in (record for block in blocks for record in block.records()):
            frames = to_float(as_matrix(only_output(streams, config)), _FLOAT32)
            if (large := frames > limit).any():
                replaced += int(large.sum())
                frames = np.where(large, np.float32(math.log(frames.shape[0 if single else 1])), frames)
            path = following() if following else None
            record = encoded(re.sub(r"\s", "_", PureWindowsPath(path).stem if path else key) or "_") + b" "
            if as_text:
                record += (" [" + "".join("\n  " + " ".join(row) for row in as_texts(frames)) + " ]\n").encode()
            else:
                record += BINARY_MARK + b"FM " + struct.pack("<bibi", 4, len(frames), 4, frames.shape[1])
                record += frames.astype("<f4").tobytes()
            if archive is not None:
                archive.write(record)
            elif path:
                with output.create(plain_path(path), make_folder=True) as file:
                    file.write(record)
    if replaced:
        logger.warning(
            "As in CNTK, %d values above %g were replaced. Set 'overflow_value' to keep them.", replaced, limit
        )
