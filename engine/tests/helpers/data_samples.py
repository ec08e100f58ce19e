"""A small data set in every format, laid out by hand from the formats' descriptions, with the values that it holds."""

import base64
import io
import struct
import zipfile
from typing import NamedTuple

import numpy as np
from PIL import Image

import graphmill_engine as gm
from lattice_files import as_floats, random_lattice


class Sample(NamedTuple):
    readers: list
    files: dict
    expected: list

    def save(self, folder):
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def values(readers, root=".", **options):
    sequences = gm.data.read(readers, root=root, **options)
    return [{name: np.asarray(rows).tolist() for name, rows in sequence.items()} for sequence in sequences]


def hot(indices, dim):
    return np.eye(dim)[indices].tolist()


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def png(pixels):
    return saved(lambda file: Image.fromarray(np.array(pixels, np.uint8)).save(file, "PNG"))


def htk(frames, order=">"):
    frames = np.array(frames, order + "f4")
    return struct.pack(order + "iiHH", len(frames), 100_000, 4 * frames.shape[1], 9) + frames.tobytes()


def cbf():
    chunk = struct.pack("<2I", 2, 1) + struct.pack("<I4f", 2, 1, 2, 3, 4) + struct.pack("<I2f", 1, 5, 6)
    chunk += struct.pack("<2I2d2i2i", 2, 2, 7, 8, 0, 2, 0, 2) + struct.pack("<2Idii", 1, 1, 9, 1, 1)
    header = b"nib_ktnc" + struct.pack("<2I", 1, 2) + struct.pack("<BI1sBI", 0, 1, b"x", 0, 2)
    header += struct.pack("<BI1sBI", 1, 1, b"y", 1, 3) + struct.pack("<q2I", 12, 2, 3)
    return b"nib_ktnc" + struct.pack("<I", 1) + chunk + header + struct.pack("<q", 12 + len(chunk))


def libsvm_binary(element="f"):
    header = struct.pack("<2q2i", 3, 2, 1, 1) + struct.pack("<i1si", 1, b"x", 3) + struct.pack("<i1si", 1, b"y", 1)
    first = struct.pack(f"<2i2{element}2i3i2{element}", 2, 2, 7, 8, 0, 2, 0, 2, 2, 1, 0)
    second = struct.pack(f"<2i{element}i2i{element}", 1, 1, 9, 1, 0, 1, 1)
    return header + struct.pack("<2q", 0, len(first)) + first + second


def section(magic, name, kind, data=0, element=0, per_record=0, count=0, classes=0, content=b"", children=()):
    header = bytearray(320)
    struct.pack_into("<9H", header, 0, magic, 0x100, 320, len(children), kind, data, element, 0, per_record)
    struct.pack_into("<Q2H", header, 32, count, bool(classes), classes)
    struct.pack_into("128s2Q", header, 128, name + b":a description", 320 + len(content), 320 + len(content))
    struct.pack_into(f"<{len(children)}Q", header, 272, *children)
    return (header + content).ljust(512, b"\0")


def sections():
    return bytes(
        section(0xACE9, b"file", 1, count=2, children=[512, 1024])
        + section(0x4ACE, b"x", 2, 1, 4, 2, 4, content=struct.pack("<4f", 1, 2, 3, 4))
        + section(0x4ACE, b"y", 3, 3, 4, 1, 2, 3, struct.pack("<2I", 2, 0), children=[1536])
        + section(0x4ACE, b"names", 4, 2, count=3, content=b"a\0b\0c\0")
    )


def sparse_pc():
    # The stream "Q" is stored before "d": the reverse of the order of their names, ignoring case.
    return struct.pack("<ifi ifi fi", 1, 5, 1, 1, 6, 2, 1, 77) + struct.pack("<i ifi fi", 0, 1, 7, 0, 0, 77)


FRAMES = [[1, 2], [3, 4], [5, 6]]
PIXELS = [[[1, 2, 3], [4, 5, 6]]]
IMAGE = [{"features": [[[[3, 6]], [[2, 5]], [[1, 4]]]], "labels": hot([1], 2)}]
IMAGE_STREAMS = {"features": {"channels": 3, "height": 1, "width": 2}, "labels": {"dim": 2}}
TABLE = [{"features": [[1.5, -2]], "labels": hot([1], 2)}, {"features": [[3.25, 4000]], "labels": hot([0], 2)}]
KALDI = b"a \0BFM " + struct.pack("<bibi6f", 4, 3, 4, 2, 1, 2, 3, 4, 5, 6)
KALDI_COMPRESSED = b"b \0BCM " + struct.pack(
    "<2f2i8H4B", 0, 65535, 2, 2, 0, 64, 320, 383, 1, 2, 3, 4, 32, 128, 192, 255
)
MLF = '#!MLF!#\n"*/b.lab"\n0 1 sil\n.\n"*/a.lab"\n0 100000 sil\n100000 300000 ah -1.5\n.\n'

LATTICES = [random_lattice(np.random.default_rng(seed), words=1).content() for seed in (0, 1)]
SAMPLES = {
    "ctf": Sample(
        [{"type": "ctf", "file": "d", "streams": {"x": {"dim": 2}, "y": {"field": "Y", "dim": 3, "sparse": True}}}],
        {"d": "5 |x 1 -2.5e1 |Y 2:1 0:.5 |# a |#comment\n5\t|x 3\n|x |other 1\n7|Y |x 5 6 \n"},
        [{"x": [[1, -25], [3, 0], [0, 0]], "y": [[0.5, 0, 1]]}, {"x": [[5, 6]], "y": [[0, 0, 0]]}],
    ),
    "ctf without streams": Sample(
        ["d"], {"d": "|x 1 2 |y 1:1\n|x 3 4 |y 0:2\n"}, [{"x": [[1, 2]], "y": [[0, 1]]}, {"x": [[3, 4]], "y": [[2, 0]]}]
    ),
    "cbf": Sample(
        ["d"], {"d": cbf()}, [{"x": FRAMES[:2], "y": [[0, 0, 0], [7, 0, 8]]}, {"x": FRAMES[2:], "y": [[0, 9, 0]]}]
    ),
    "htk": Sample(
        [{"type": "htk", "scp": "d.scp", "streams": {"x": {"dim": 2, "context": [1, 0]}}}],
        {
            "d.scp": "a=f/big.htk[1,2]\nf/little.htk\nc=f/compressed.htk[0,0]\n",
            "f/big.htk": htk(FRAMES),
            "f/little.htk": htk(FRAMES[:1], "<"),
            "f/compressed.htk": struct.pack(">iiHH4f2h", 5, 100_000, 4, 0o2011, 2, 4, 1, 2, 5, 6),
        },
        [{"x": [[3, 4, 3, 4], [3, 4, 5, 6]]}, {"x": [[1, 2, 1, 2]]}, {"x": [[3, 2, 3, 2]]}],
    ),
    "htk and mlf": Sample(
        ["d.scp", "d.mlf"],
        {"d.scp": "a.mfc=f.htk[0,2]\nb.mfc=f.htk[1,1]\n", "f.htk": htk(FRAMES), "d.mlf": MLF, "s.list": "ah\nsil\n"},
        [{"features": FRAMES, "labels": hot([1, 0, 0], 2)}, {"features": FRAMES[1:2], "labels": hot([1], 2)}],
    ),
    "binary mlf with numbers for keys": Sample(
        ["d.scp", "d"],
        {"d.scp": "7=f.htk[0,2]\n", "f.htk": htk(FRAMES), "d": b"MLF" + struct.pack("<HIIH4H", 1, 7, 3, 2, 1, 1, 0, 2)},
        [{"features": FRAMES, "labels": hot([1, 0, 0], 2)}],
    ),
    "binary mlf": Sample(
        [{"type": "HTKMLFBinaryDeserializer", "mlf": "d", "streams": {"y": {"dim": 3}}}],
        {"d": b"MLF" + struct.pack("<2H1sI3HH2sI3H", 2, 1, b"a", 2, 1, 2, 2, 2, b"bc", 1, 1, 0, 1)},
        [{"y": hot([2, 2], 3)}, {"y": hot([0], 3)}],
    ),
    "lattice": Sample(
        [{"type": "LatticeDeserializer", "latticeIndexFile": "lists/d"}],
        {
            "lists/d": "a.toc\n",
            "lists/a.toc": f"a=all.lats[{len(LATTICES[0])}]\nb=[0]\n",
            "lists/all.lats": b"".join(LATTICES),
        },
        [{"lattice": as_floats(content).tolist()} for content in LATTICES[::-1]],
    ),
    "kaldi": Sample(["d"], {"d": KALDI + KALDI_COMPRESSED}, [{"features": FRAMES}, {"features": [[32, 3], [192, 4]]}]),
    "kaldi text": Sample(
        ["d", {"type": "kaldi_labels", "ark": "ark,t:post", "streams": {"labels": {"dim": 2}}}],
        {"d": "a  [\n 1 2\n 3 4\n 5 6 ]\n", "post": "a [ 1 1 ] [ 0 0.25 1 0.75 ] [ ]\n"},
        [{"features": FRAMES, "labels": [[0, 1], [0.25, 0.75], [0, 0]]}],
    ),
    "kaldi scp": Sample(
        [{"type": "kaldi", "rx": "rx", "counts": "counts"}, "post"],
        {
            "rx": "scp:d.scp\n",
            "d.scp": "a f/d.ark:2\n",
            "counts": "a 3\n",
            "f/d.ark": KALDI,
            "post": b"a \0B" + struct.pack("<bi bi bibf", 4, 1, 4, 1, 4, 1, 4, 0.5),
        },
        [{"features": FRAMES, "labels": [[0, 0.5]]}],
    ),
    "uci": Sample(
        [
            {
                "type": "uci",
                "file": "d",
                "streams": {"features": {"start": 1, "dim": 2}, "labels": {"start": 0, "dim": 1, "label_mapping": "m"}},
            }
        ],
        {"d": "dog 1.5 -2\ncat 3.25 4e3\n", "m": "cat\ndog\n"},
        TABLE,
    ),
    "csv": Sample(
        [{"file": "d", "label_mapping": "m"}],
        {"d": 'id,a,b,class\nr1,1.5,-2,"dog"\nr2,3.25,4e3,cat\n', "m": "cat\ndog\n"},
        TABLE,
    ),
    "libsvm": Sample(
        ["d"],
        {"d": "+1 qid:3 1:0.5 3:2 # a comment\n-1 2:4\n"},
        [{"features": [[0.5, 0, 2]], "labels": [[1]]}, {"features": [[0, 4, 0]], "labels": [[-1]]}],
    ),
    "libsvm_binary": Sample(
        [{"type": "libsvm_binary", "file": "d"}],
        {"d": libsvm_binary()},
        [{"x": [[7, 0, 8]], "y": [[1]]}, {"x": [[0, 0, 0]], "y": [[0]]}, {"x": [[0, 9, 0]], "y": [[1]]}],
    ),
    "sparse_pc": Sample(
        [
            {
                "type": "sparse_pc",
                "file": "d",
                "streams": {"d": {"dim": 3}, "Q": {"dim": 2}},
                "verificationCode": 77,
                "microbatchSize": 2,
                "sparsenessFactor": 1,
            }
        ],
        {"d": sparse_pc()},
        [{"Q": [[0, 5], [0, 0]], "d": [[0, 0, 6], [7, 0, 0]], "labels": [[1], [0]]}],
    ),
    "binary": Sample(["d"], {"d": sections()}, [{"x": [[1, 2]], "y": hot([2], 3)}, {"x": [[3, 4]], "y": hot([0], 3)}]),
    "lmsequence": Sample(
        [{"type": "lmsequence", "file": "d", "vocabulary": "v"}],
        {"d": "</s> a zebra </s>\n", "v": "2 9 a 0\n0 9 </s> 0\n1 9 <unk> 0\n"},
        [{"features": hot([0, 2, 1], 3), "labels": hot([2, 1, 0], 3)}],
    ),
    "lusequence": Sample(
        [
            {
                "type": "lusequence",
                "file": "d",
                "input_tokens": "i",
                "output_tokens": "o",
                "word_map": "m",
                "word_context": [0, 1],
            }
        ],
        {"d": "a zebra X\nEOS O\nb X\n", "i": "a\n<unk>\n", "o": "O\nX\n", "m": "a a\nb a\n"},
        [
            {"features": [[1, 1, 0, 1], [0, 1, 0, 1]], "labels": hot([1, 0], 2)},
            {"features": [[1, 0, 1, 0]], "labels": hot([1], 2)},
        ],
    ),
    "image": Sample(
        [{"file": "maps/d", "streams": IMAGE_STREAMS}],
        {
            "maps/d": ".../a b.png\t1\nk\tall.zip@/f/a.png\t1\n",
            "maps/a b.png": png(PIXELS),
            "all.zip": zipped({"f/a.png": png(PIXELS)}),
        },
        IMAGE * 2,
    ),
    "base64_image": Sample(
        [{"file": "d", "streams": IMAGE_STREAMS}], {"d": f"1\t{base64.b64encode(png(PIXELS)).decode()}\n"}, IMAGE
    ),
    "npy": Sample(
        ["d"], {"d": saved(np.save, np.array(FRAMES, ">i2", order="F"))}, [{"features": [row]} for row in FRAMES]
    ),
    "npz": Sample(
        ["d"],
        {"d": saved(np.savez_compressed, x=FRAMES, y=[7, 8], **{"x.lengths": [2, 1], ".keys": ["a", "b"]})},
        [{"x": FRAMES[:2], "y": [[7]]}, {"x": FRAMES[2:], "y": [[8]]}],
    ),
}
