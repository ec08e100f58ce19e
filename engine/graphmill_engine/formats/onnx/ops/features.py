"""The ops of ai.onnx.ml that prepare features: encoders, imputers, scalers and selections."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill_engine.analysis.independence import per_sequence
from graphmill_engine.core import sizes
from graphmill_engine.core.calls import host
from graphmill_engine.core.elementwise import absolute, cast, checked, equal, is_float, select, sqrt
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import concatenate, pad_axis, reshape, slice_axis
from graphmill_engine.core.node import FLOAT32, INT64, STRING, Array, Node, constant
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.strings import cells_of, string_array
from graphmill_engine.formats.onnx.ops.casts import convert
from graphmill_engine.formats.onnx.registry import ML, choose, one_of, op
from graphmill_engine.formats.onnx.scope import Scope
from graphmill_engine.formats.onnx.tensors import dtype_of
from graphmill_engine.support.budget import checkpoint, reserve
from graphmill_engine.support.errors import InputError, ModelError, listing

_KINDS = {"strings": STRING, "int64s": INT64, "floats": FLOAT32}
_INTEGER = re.compile(r"-?[0-9]{1,19}")
_NAN = object()
"""Stands for NaN among keys, since that equals nothing."""


@dataclass(frozen=True, eq=False)
class Keys:
    """`missing` is the position of a value that is no key. With None, such a value is an error."""

    positions: dict[Any, int]
    missing: int | None


@per_sequence
def find_positions(values: Array, *, keys: Keys) -> Array:
    def position(value: Any) -> int:
        found = keys.positions.get(value if value == value else _NAN, keys.missing)
        if found is None:
            known = listing(map(str, keys.positions))
            raise InputError(f"Expected one of the categories {known}, but got {value!r:.80}.")
        return found

    reserve(values.size * INT64.itemsize, "the positions of categories")
    return np.fromiter(map(position, cells_of(values)), INT64, values.size).reshape(values.shape)


def _positions(x: Node, keys: Array, *, strict: bool = False) -> Node:
    """Where each element is among the keys, or else their number."""
    if (x.dtype == STRING) != (keys.dtype == STRING):
        raise ModelError(f"Expected {'strings' if keys.dtype == STRING else 'numbers'}, as its keys are.")
    table = {key if key == key else _NAN: position for position, key in enumerate(keys.ravel().tolist())}
    return host(find_positions, INT64, x.shape, x, keys=Keys(table, None if strict else keys.size))


def _mapped(x: Node, keys: Array, values: Array, default: Any) -> Node:
    if keys.size != values.size:
        raise ModelError(f"Expected as many values as keys, but got {values.size} and {keys.size}.")
    table = np.concatenate([values.ravel(), np.array([default], values.dtype).ravel()[:1]])
    return gather(constant(table), _positions(x, keys))


def listed(attributes: dict[str, Any], prefix: str) -> Array:
    """The one of the attributes PREFIX_strings, PREFIX_int64s and so on that is given."""
    given = [name for name, value in attributes.items() if name.startswith(f"{prefix}_") and len(value)]
    if len(given) != 1:
        raise ModelError(f"Expected one attribute that lists the {prefix}, but got {len(given)}.")
    kind = given[0].removeprefix(f"{prefix}_").replace("ints", "int64s")
    return np.asarray(attributes[given[0]], _KINDS.get(kind))


@op("LabelEncoder", domain=ML)
def label_encoder(x: Node, *, classes_strings: Sequence[str] = (), **attributes: Any) -> Node:
    if classes_strings:
        return category_mapper(x, cats_strings=classes_strings, cats_int64s=range(len(classes_strings)), **attributes)
    values = listed(attributes, "values")
    kind = "string" if values.dtype == STRING else "float" if is_float(values.dtype) else "int64"
    default = attributes.get("default_tensor", attributes.get(f"default_{kind}"))
    return _mapped(x, listed(attributes, "keys"), values, default)


@op("CategoryMapper", domain=ML)
def category_mapper(
    x: Node,
    *,
    default_int64: int,
    default_string: str,
    cats_strings: Sequence[str] = (),
    cats_int64s: Sequence[int] = (),
) -> Node:
    strings, numbers = string_array(cats_strings), np.array(cats_int64s, INT64)
    if x.dtype == STRING:
        return _mapped(x, strings, numbers, default_int64)
    return _mapped(x, numbers, strings, default_string)


@op("OneHotEncoder", domain=ML)
def one_hot_encoder(x: Node, *, zeros: int, **attributes: Any) -> Node:
    categories = listed(attributes, "cats")
    found = _positions(x if x.dtype == STRING else cast(x, INT64), categories, strict=not zeros)
    return cast(equal(reshape(found, (*x.shape, 1)), constant(np.arange(len(categories)), INT64)), FLOAT32)


@op("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Node, indices: Node) -> Node:
    x = reshape(x, (1, *x.shape)) if x.rank == 1 else x
    return gather(x, reshape(cast(indices, INT64), (sizes.product(indices.shape),)), x.rank - 1)


@op("Binarizer", domain=ML)
def binarizer(x: Node, *, threshold: float) -> Node:
    return cast((x if is_float(x.dtype) else cast(x, FLOAT32)) > threshold, x.dtype)


def _per_feature(x: Node, values: Sequence[float], name: str) -> Node:
    """One value for all the features, or one for each."""
    if len(values) == 1:
        return constant(values[0], x.dtype)
    message = f"Expected {len(values)} features, as the attribute {name!r} has, but the shape is {{}}."
    checks = sizes.require(sizes.equal_sizes(x.shape[-1], len(values)), message, x.shape)
    return checked(constant(values, x.dtype), checks=checks)


@op("Imputer", domain=ML)
def imputer(
    x: Node,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
) -> Node:
    if not is_float(x.dtype):
        return select(equal(x, replaced_value_int64), _per_feature(x, imputed_value_int64s, "imputed_value_int64s"), x)
    missing = ~equal(x, x) if np.isnan(replaced_value_float) else equal(x, replaced_value_float)
    return select(missing, _per_feature(x, imputed_value_floats, "imputed_value_floats"), x)


@op("Scaler", domain=ML)
def scaler(x: Node, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Node:
    x = x if is_float(x.dtype) else cast(x, FLOAT32)
    return cast((x - _per_feature(x, offset, "offset")) * _per_feature(x, scale, "scale"), FLOAT32)


@op("Normalizer", domain=ML)
def normalizer(x: Node, *, norm: str) -> Node:
    one_of(("MAX", "L1", "L2"), norm, "norm")
    x, last = cast(x, FLOAT32), [x.rank - 1]
    if norm == "MAX":
        size = reduce(x, "max", last)
    else:
        size = reduce(absolute(x), "sum", last) if norm == "L1" else sqrt(reduce(x * x, "sum", last))
    return x / select(equal(size, 0), 1, size)


@op("FeatureVectorizer", domain=ML)
def feature_vectorizer(*parts: Node, inputdimensions: Sequence[int] = ()) -> Node:
    columns = []
    for part, width in zip(parts, inputdimensions, strict=True):
        shape = (1, sizes.product(part.shape)) if part.rank < 2 else (part.shape[0], sizes.product(part.shape[1:]))
        kept = sizes.smaller(shape[1], width)
        rows = slice_axis(reshape(cast(part, FLOAT32), shape), 1, 0, kept)
        columns.append(reshape(pad_axis(rows, 1, 0, width - kept), (shape[0], width)))
    return concatenate(columns, 1)


@op("ZipMap", domain=ML)
def zip_map(x: Node, **labels: Any) -> Node:
    """The scores stay a tensor. The names of its columns are in the model's description."""
    count = len(listed(labels, "classlabels"))
    message = f"Expected a score for each of {count} classes, but the shape is {{}}."
    return checked(x, checks=sizes.require(sizes.equal_sizes(x.shape[-1], count), message, x.shape))


def _entries(cell: str | bytes, value_type: type) -> dict[str, Any]:
    """A map travels as a string that holds a JSON object."""
    checkpoint()
    try:
        return {key: value_type(value) for key, value in json.loads(cell).items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        expected = """a string that holds a JSON object, such as '{"a": 1.5}'"""
        raise InputError(f"Expected a map as {expected}, but got {cell[:80]!r}.") from None


@per_sequence
def spread_maps(maps: Array, *, keys: Keys, width: int, text: bool) -> Array:
    """A row for each map, with a column for each of the keys."""
    reserve(maps.size * width * 8, "the values of maps")
    rows = np.full((maps.size, width), "" if text else 0, STRING if text else np.float64)
    for row, cell in zip(rows, maps.flat, strict=True):
        for key, value in _entries(cell, str if text else float).items():
            if key in keys.positions:
                row[keys.positions[key]] = value
    return rows


def order_maps(maps: Array) -> Array:
    """A row for each map, with its values in the order of its integer keys."""
    reserve(sum(map(len, cells_of(maps))) * 16, "the values of maps")
    entries = [_entries(cell, str) for cell in maps.flat]
    if len(set(map(len, entries))) > 1 or not all(_INTEGER.fullmatch(key) for row in entries for key in row):
        raise InputError("Expected maps of one size, whose keys are integers.")
    values = [row[key] for row in entries for key in sorted(row, key=int)]
    return string_array(values, (len(entries), len(entries[0]) if entries else 0))


def _spread(x: Node, names: Sequence[Any], width: int, text: bool) -> Node:
    if x.dtype != STRING:
        raise ModelError(f"Expected a map, but got a tensor of {x.dtype}.")
    keys = Keys({str(name): place for place, name in enumerate(names)}, None)
    shape = (sizes.product(x.shape), width)
    return host(spread_maps, STRING if text else np.float64, shape, x, keys=keys, width=width, text=text)


@op("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: Node, *, scope: Scope, string_vocabulary: Sequence[str] = (), int64_vocabulary: Sequence[int] = ()
) -> Node:
    names = string_vocabulary or int64_vocabulary
    declared = scope.declared.get(scope.operation.inputs[0])
    dtype = dtype_of(declared.map_values) if declared and declared.map_values else FLOAT32
    return convert(_spread(x, names, len(names), dtype == STRING), dtype)


@op("CastMap", domain=ML)
def cast_map(x: Node, *, scope: Scope, cast_to: str, map_form: str, max_map: int) -> Node:
    dtype = choose({"TO_FLOAT": FLOAT32, "TO_STRING": STRING, "TO_INT64": INT64}, cast_to, "cast_to")
    one_of(("DENSE", "SPARSE"), map_form, "map_form")
    if map_form == "DENSE" and x.dtype == STRING:
        return convert(host(order_maps, STRING, (sizes.product(x.shape), None), x), dtype)
    scope.lowering.limits.check("memory", max_map * 128, "The size in bytes of the keys of a CastMap")
    return convert(_spread(x, range(max_map), max_map, dtype == STRING), dtype)
