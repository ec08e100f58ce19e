"""What a version of a model consists of: blobs, each named by the SHA-256 of its bytes.

A model that is one file is that file's blob. Any other has a manifest, which is a blob too. It names the files, and the
contents of the models that a graph calls. Nothing here can change, and nothing refers to a record, so a graph outlives
the models that it was bound to.
"""

from collections.abc import Callable, Iterable
from typing import Annotated

from pydantic import BaseModel, Field

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Content(BaseModel, frozen=True):
    sha256: Digest
    """Of the model's file. For a folder, of its manifest."""
    size: int
    manifest: Digest | None = None

    @property
    def root(self) -> str:
        """The blob from which all its others are found. Contents with the same root are the same model."""
        return self.manifest or self.sha256


class Binding(BaseModel, frozen=True):
    """What a `Call` node's `model` and `version` meant when its graph was stored."""

    model: str
    version: int | None = None
    content: Content


class Manifest(BaseModel, frozen=True):
    files: dict[str, Digest]
    """By their names in the model's folder. The names are never used as paths."""
    main: str | None = None
    """The model file, where the model was given as a file and not as a folder."""
    calls: tuple[Binding, ...] = ()


def blobs_of(contents: Iterable[Content], read_manifest: Callable[[str], Manifest]) -> set[str]:
    """All that these need, with those of the models that they call."""
    blobs: set[str] = set()
    visited: set[str] = set()
    pending = list(contents)
    while pending:
        content = pending.pop()
        blobs.add(content.root)
        if content.manifest and content.manifest not in visited:
            visited.add(content.manifest)
            manifest = read_manifest(content.manifest)
            blobs.update(manifest.files.values())
            pending += [binding.content for binding in manifest.calls]
    return blobs
