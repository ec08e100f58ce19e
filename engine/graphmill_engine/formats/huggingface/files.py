"""Recognising a Hugging Face folder, reading its JSON files, and choosing among its ONNX variants."""

import posixpath
import re
from collections.abc import Mapping
from functools import cached_property

from graphmill_engine.formats.huggingface.settings import Settings, parse_json
from graphmill_engine.ops.attributes import TEXT
from graphmill_engine.support.errors import ModelError, listing
from graphmill_engine.support.folders import Folder

CONFIG = "config.json"
CHOICES = "graphmill.json"
"""The file in which a folder's owner chooses the variant."""
_LARGEST_TEXT = 256 << 20
_PARTS = ("decoder_with_past_model", "decoder_model_merged", "decoder_model", "encoder_model", "model")
"""How the names of exported files start. A name that starts with another comes before it."""
_FILE_NAME = re.compile(rf"({'|'.join(_PARTS)})(?:[_.-](.+))?")


class ModelFiles:
    """A file `PART_VARIANT.onnx` holds one part of the model, such as "encoder_model", in a variant such as "int8"."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.names = folder.listed()
        self._parts: dict[str, dict[str, str]] = {}
        """By the part and the variant, a file. The plain variant is called ""."""
        for name in sorted(self.names, key=lambda name: name.count("/")):
            place, (stem, suffix) = posixpath.dirname(name), posixpath.splitext(posixpath.basename(name))
            if suffix == ".onnx" and place in ("", "onnx"):
                part, variant = found.groups("") if (found := _FILE_NAME.fullmatch(stem)) else ("model", name)
                self._parts.setdefault(part, {}).setdefault(variant, name)

    @classmethod
    def of(cls, folder: Folder) -> "ModelFiles | None":
        """None unless it is a whole folder with a model's configuration and ONNX files."""
        if folder.main or CONFIG not in (files := cls(folder)).names:
            return None
        if not files._parts:
            if any(name.endswith((".safetensors", "pytorch_model.bin")) for name in files.names):
                raise ModelError(
                    "The folder has a Hugging Face model, but no ONNX file such as 'onnx/model.onnx'. "
                    "Make one with `optimum-cli export onnx`."
                )
            return None
        return files

    @cached_property
    def config(self) -> Settings:
        return self.settings(CONFIG)

    @property
    def architecture(self) -> str:
        """The class that the model was saved from, such as "BertForSequenceClassification"; or nothing."""
        listed = self.config.values.get("architectures")
        return str(listed[0]) if isinstance(listed, list) and listed else ""

    def text(self, name: str) -> str:
        if name not in self.names:
            raise ModelError(
                f"The folder has no {name!r}, which this model needs. Its files are {listing(self.names)}. "
                "To use the ONNX file without its preparation, load that file in place of the folder."
            )
        if (size := (path := self.folder.file(name)).stat().st_size) > _LARGEST_TEXT:
            raise ModelError(f"The file {name!r} has {size:,} bytes, but at most {_LARGEST_TEXT:,} are read.")
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise ModelError(f"The file {name!r} is not text in UTF-8.") from None

    def settings(self, name: str, *, optional: bool = False) -> Settings:
        """An optional file that is missing has no settings."""
        values = {} if optional and name not in self.names else parse_json(name, self.text(name))
        if not isinstance(values, Mapping):
            raise ModelError(f"Expected a JSON object in the file {name!r}.")
        return Settings(name, values)

    def has_part(self, part: str) -> bool:
        return part in self._parts

    def onnx_file(self, part: str = "model") -> str:
        """The chosen variant, else the plain one, else the only one."""
        if (variants := self._parts.get(part)) is None:
            found = (name for files in self._parts.values() for name in files.values())
            raise ModelError(f"The folder has no '{part}.onnx', which this model needs. It has {listing(found)}.")
        choices = self.settings(CHOICES, optional=True)
        choices.refuse_others({"variant"})
        variant = choices.get("variant", TEXT, next(iter(variants)) if len(variants) == 1 else "")
        if variant not in variants:
            wanted = f"no variant {variant[:80]!r} of" if variant else "several variants, but no plain"
            raise ModelError(
                f"The folder has {wanted} '{part}.onnx'. Choose one of {listing(variants, 30)} "
                f'by writing {{"variant": NAME}} in the file {CHOICES!r}.'
            )
        return variants[variant]

    def main_file(self) -> str:
        """The ONNX file that stands for the model where one is wanted."""
        return self.onnx_file(next(part for part in reversed(_PARTS) if part in self._parts))
