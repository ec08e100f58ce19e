"""What bears on a change of the default version: whether its clients will still work, and Triton's way of asking."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import AliasChoices, BaseModel, Field, ValidationError

import graphmill_engine as gm
from graphmill_engine.hosting import listing

_MOST_MISFITS = 20
Shape = tuple[int | None, ...] | None


class _Versions(BaseModel):
    versions: list[int] = []


class _Config(BaseModel):
    version_policy: dict[Literal["latest", "all", "specific"], _Versions] | None = Field(
        None, validation_alias=AliasChoices("version_policy", "versionPolicy")
    )


@dataclass(frozen=True)
class VersionPolicy:
    """Triton's choice of the versions to serve. The highest of them answers by default."""

    specific: frozenset[int] = frozenset()
    """Empty for the policies `latest` and `all`."""

    @classmethod
    def of(cls, config: str | None) -> Self | None:
        """From a model configuration as JSON text, if that has a policy."""
        try:
            policy = _Config.model_validate_json(config or "{}").version_policy
        except ValidationError as error:
            first = error.errors()[0]
            place = "".join(f".{str(step)[:80]}" for step in first["loc"])
            raise gm.InputError(f"The parameter config{place} is wrong: {first['msg']}.") from None
        if not policy:
            return None
        if len(policy) > 1 or ("specific" in policy and not policy["specific"].versions):
            raise gm.InputError("A version_policy has one of 'latest', 'all' and 'specific', which needs 'versions'.")
        return cls(frozenset(policy["specific"].versions if "specific" in policy else ()))

    def highest(self, numbers: Collection[int]) -> int:
        if missing := self.specific.difference(numbers):
            known = listing(map(str, sorted(numbers)))
            raise gm.InputError(f"The version_policy names version {min(missing)}, but the versions are {known}.")
        return max(self.specific or numbers)


def misfits(old: gm.Graph, number: int, new: gm.Graph) -> list[str]:
    """The ways in which a client of `old`, which is the version `number`, could fail with `new`."""
    found = [*_of_inputs(old, f"version {number}", new), *_of_outputs(old, f"version {number}", new)]
    if len(found) > _MOST_MISFITS:
        found[_MOST_MISFITS:] = [f"There are {len(found) - _MOST_MISFITS:,} more differences from version {number}."]
    return found


def _of_inputs(old: gm.Graph, earlier: str, new: gm.Graph) -> Iterator[str]:
    before, after = ({graph.key(variable): variable for variable in graph.inputs} for graph in (old, new))
    for key, was in before.items():
        if (now := after.get(key)) is None:
            yield f"The input {key!r} of {earlier} is gone."
        elif _kind(now) != _kind(was) or not _covers(new.required_shape(now), old.required_shape(was)):
            yield f"The input {key!r} is {_type(new, now)}, but in {earlier} it is {_type(old, was)}."
    for key, now in after.items():
        if now.value is None and (key not in before or before[key].value is not None):
            yield f"The input {key!r} is required, but {earlier} does without it."


def _of_outputs(old: gm.Graph, earlier: str, new: gm.Graph) -> Iterator[str]:
    before, after = (dict(zip(graph.output_keys, graph.outputs, strict=True)) for graph in (old, new))
    for key, was in before.items():
        if (now := after.get(key)) is None:
            yield f"The output {key!r} of {earlier} is gone."
            continue
        # A free size may be one that the importer could not work out, so only two known sizes disagree.
        if _kind(now) != _kind(was) or _disagree(new.required_shape(now), old.required_shape(was)):
            yield f"The output {key!r} is {_type(new, now)}, but in {earlier} it is {_type(old, was)}."


def _kind(variable: gm.Variable) -> tuple[object, int]:
    return variable.dtype, len(variable.dynamic_axes)


def _covers(wide: Shape, narrow: Shape) -> bool:
    """Whether every value of the second shape has the first."""
    if wide is None or narrow is None:
        return wide is None
    return len(wide) == len(narrow) and all(size in (None, other) for size, other in zip(wide, narrow, strict=True))


def _disagree(one: Shape, other: Shape) -> bool:
    if one is None or other is None:
        return False
    return len(one) != len(other) or any(
        None not in pair and pair[0] != pair[1] for pair in zip(one, other, strict=True)
    )


def _type(graph: gm.Graph, variable: gm.Variable) -> str:
    shape = graph.required_shape(variable)
    sizes = ["..."] if shape is None else ["?" if size is None else str(size) for size in shape]
    return f"{variable.dtype} [{', '.join([*variable.dynamic_axes, *sizes])}]"
