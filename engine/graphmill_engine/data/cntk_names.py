"""The names that CNTK's configurations use for readers and writers."""

import logging
from collections.abc import Collection

from graphmill_engine.support.errors import DataError, listing, suggestion

logger = logging.getLogger("graphmill_engine.data")

MODULES = {
    "Cntk.Reader.HTKMLF": "htk",
    "Cntk.Reader.LMSequence": "lmsequence",
    "Cntk.Reader.LUSequence": "lusequence",
    "Cntk.Reader.UCIFast": "uci",
    "Cntk.Reader.SVMBinary": "libsvm_binary",
    "Cntk.Reader.SparsePC": "sparse_pc",
    "Cntk.Reader.Kaldi2": "kaldi",
    "Cntk.Reader.Binary": "binary",
    "Cntk.Composite": "composite",
    "Cntk.Deserializers.HTK": "htk",
    "LatticeDeserializer": "lattice",
    "HTKMLFBinaryDeserializer": "mlf",
    "Cntk.Deserializers.TextFormat": "ctf",
    "Cntk.Deserializers.Binary": "cbf",
    "Cntk.Deserializers.Image": "image",
}
OLD_NAMES = {
    "HTKMLFReader": "Cntk.Reader.HTKMLF",
    "LMSequenceReader": "Cntk.Reader.LMSequence",
    "LUSequenceReader": "Cntk.Reader.LUSequence",
    "UCIFastReader": "Cntk.Reader.UCIFast",
    "LibSVMBinaryReader": "Cntk.Reader.SVMBinary",
    "SparsePCReader": "Cntk.Reader.SparsePC",
    "Kaldi2Reader": "Cntk.Reader.Kaldi2",
    "BinaryReader": "Cntk.Reader.Binary",
    "HTKMLFWriter": "Cntk.Reader.HTKMLF",
    "BinaryWriter": "Cntk.Reader.Binary",
    "LUSequenceWriter": "Cntk.Reader.LUSequence",
    "LMSequenceWriter": "Cntk.Reader.LMSequence",
    "Kaldi2Writer": "Cntk.Reader.Kaldi2",
    "CompositeDataReader": "Cntk.Composite",
    "HTKDeserializers": "Cntk.Deserializers.HTK",
    "CNTKTextFormatReader": "Cntk.Deserializers.TextFormat",
    "CNTKBinaryReader": "Cntk.Deserializers.Binary",
    "ImageReader": "Cntk.Deserializers.Image",
}
_announced: set[str] = set()


def resolve_type(name: str, types: Collection[str], role: str) -> str:
    """Our name for a reader or writer, given that, a module's name or an old name, in any case."""
    known = {known.casefold(): known for known in (*types, *MODULES, *OLD_NAMES)}
    name = known.get(name.casefold(), name)
    if name in OLD_NAMES:
        if name not in _announced:
            _announced.add(name)
            logger.warning("%s is an old name; its replacement is %s.", name, OLD_NAMES[name])
        name = OLD_NAMES[name]
    if (found := MODULES.get(name, name)) not in types:
        hint = suggestion(name, known.values()) if name not in MODULES else ""
        raise DataError(f"There is no {role} of type {name[:80]!r}.{hint} The types are {listing(types, 24)}.")
    return found
