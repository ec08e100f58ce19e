"""From sound files to samples, windows and spectrograms. soundfile decodes, and soxr changes the rate."""

import io
import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np

from graphmill_engine.analysis.independence import per_sequence
from graphmill_engine.core.calls import host_call, result
from graphmill_engine.core.elementwise import absolute, cast, checked, log, maximum
from graphmill_engine.core.indexing import gather
from graphmill_engine.core.movement import iota, slice_axis, split, swap_last_axes, windows
from graphmill_engine.core.node import FLOAT32, INT64, Array, constant, show_shape
from graphmill_engine.core.reductions import reduce
from graphmill_engine.core.sequences import check_lengths
from graphmill_engine.core.sizes import at_least, require
from graphmill_engine.core.strings import file_of
from graphmill_engine.core.tensor import Tensor
from graphmill_engine.ops.attributes import NUMBER, POSITIVE, REQUIRED, Attribute, integer
from graphmill_engine.ops.declarations import Call, declare
from graphmill_engine.ops.operands import outside_loops, packing_of
from graphmill_engine.ops.sequences import new_sequence
from graphmill_engine.ops.tokenizing import one_string_each
from graphmill_engine.support.budget import checkpoint, reserve
from graphmill_engine.support.errors import InputError, ModelError, UnsupportedError

_RATES = range(1000, 768_001)
_SAMPLE_RATE = Attribute("sampleRate", integer(_RATES[0], _RATES[-1]), 16_000, "Samples a second.")
_SAMPLES_PER_CHECKPOINT = 1 << 16
_LEAST_POWER = 1e-10


def _blocks_of(content: bytes, rate: int) -> Iterator[Array]:
    """The mean of a file's channels, at this rate. A header may state any length, so none is trusted."""
    try:
        import soundfile
        import soxr
    except (ImportError, OSError):
        raise UnsupportedError("Sound needs the extra 'data': pip install 'graphmill[data]'.") from None
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            if file.samplerate not in _RATES:
                raise InputError(f"Expected from {_RATES[0]} to {_RATES[-1]} samples a second, not {file.samplerate}.")
            resampler = soxr.ResampleStream(file.samplerate, rate, 1) if file.samplerate != rate else None
            count = max(_SAMPLES_PER_CHECKPOINT // max(file.channels, rate // file.samplerate), 1)
            is_last = False
            while not is_last:
                block = file.read(count, "float32", always_2d=True).mean(1)
                if not np.isfinite(block).all():
                    raise InputError("The sound has samples that are not finite.")
                is_last = not len(block)
                yield resampler.resample_chunk(block, is_last) if resampler else block
    except soundfile.SoundFileError as error:
        reason = getattr(error, "error_string", "").strip()
        raise InputError(f"Expected a sound file, such as WAV, FLAC, Ogg or MP3. {reason}".strip()) from None


@per_sequence
def decode_sounds(files: Array, *, rate: int) -> tuple[Array, Array]:
    """All the files' samples, and the number that each has."""
    blocks, counts = [np.zeros(0, FLOAT32)], np.zeros(len(files), INT64)
    for number, cell in enumerate(files):
        for block in _blocks_of(file_of(cell), rate):
            checkpoint()
            reserve(2 * block.nbytes, "the samples of the sound")  # Joining copies them.
            blocks.append(block)
            counts[number] += len(block)
    return np.concatenate(blocks), counts


@declare("DecodeAudio", "audio", "Each sound file as a sequence of samples: the mean of its channels.", _SAMPLE_RATE)
def _decode_audio(call: Call, audio: Tensor) -> Tensor:
    files = one_string_each(audio, "a sound file")
    found = host_call(decode_sounds, files, rate=call["sampleRate"])
    sequence = new_sequence(call, result(found, 1, INT64, files.shape))
    return Tensor(result(found, 0, FLOAT32, (sequence.packing.rows,)), True, sequence)


def _cuts(clip: Array, length: int) -> list[int]:
    """Where its windows start, and its end. A word is least likely to be cut where it is quietest."""
    cuts, pause = [0], max(length // 150, 1)
    while len(clip) - cuts[-1] > length:
        checkpoint()
        # A last window that is too short to hold a word would get invented ones.
        start, end = cuts[-1] + length - length // 6, min(cuts[-1] + length, len(clip) - length // 30)
        energy = np.square(clip[start:end], dtype=np.float64).cumsum()
        loudness = energy[pause:] - energy[:-pause]
        cuts.append(end - (pause + 1) // 2 - int(loudness[::-1].argmin()) if len(loudness) else end)
    return [*cuts, len(clip)] if len(clip) else cuts


@per_sequence
def split_sounds(samples: Array, lengths: Array, *, length: int) -> tuple[Array, Array]:
    """All the clips' windows, and the number that each has."""
    check_lengths(lengths, len(samples))
    reserve(4 * length * FLOAT32.itemsize, "the loudness of the sound")
    parts, counts = [], []
    for start, end in pairwise([0, *lengths.cumsum().tolist()]):
        checkpoint()
        cuts = _cuts(clip := samples[start:end], length)
        reserve((len(cuts) - 1) * length * FLOAT32.itemsize, "the windows of the sound")
        parts += [clip[first:last] for first, last in pairwise(cuts)]
        counts.append(len(cuts) - 1)
    padded = np.zeros((len(parts), length), FLOAT32)
    for row, part in zip(padded, parts, strict=True):
        checkpoint()
        row[: len(part)] = part
    return padded, np.array(counts, INT64)


@declare(
    "SplitAudio",
    "samples",
    "A sequence of samples as one of windows, padded with zeros. Each is cut where its last sixth is quietest.",
    Attribute("windowLength", integer(100), REQUIRED, "The samples in a window."),
)
def _split_audio(call: Call, samples: Tensor) -> Tensor:
    outside_loops(samples)
    packing, length = packing_of(samples), call["windowLength"]
    if samples.sample_shape:
        raise ModelError(f"Expected one number for each step, but got the shape {show_shape(samples.sample_shape)}.")
    found = host_call(split_sounds, cast(samples.node, FLOAT32), packing.lengths, length=length)
    sequence = new_sequence(call, result(found, 1, INT64, (packing.batch,)))
    return Tensor(result(found, 0, FLOAT32, (sequence.packing.rows, length)), True, sequence)


@lru_cache(4)
def _fourier_basis(size: int) -> Array:
    """A frame times this gives the real parts of its spectrum under a Hann window, and then the imaginary ones."""
    angles = np.arange(size)[:, None] * (2 * np.pi / size)
    phases = angles * np.arange(size // 2 + 1)
    return (np.hstack([np.cos(phases), np.sin(phases)]) * (1 - np.cos(angles)) / 2).astype(FLOAT32)


@lru_cache(4)
def _mel_filters(size: int, bands: int, rate: int) -> Array:
    """Triangles of equal area on Slaney's scale: 15 even steps up to 1 kHz, then 27 for each factor of 6.4."""
    ratio, highest = math.log(6.4) / 27, rate / 2
    mels = np.linspace(0, 15 * highest / 1000 if highest < 1000 else 15 + math.log(highest / 1000) / ratio, bands + 2)
    edges = 1000 * np.where(mels < 15, mels / 15, np.exp((mels - 15) * ratio))
    hertz, low, middle, high = np.linspace(0, highest, size // 2 + 1)[:, None], edges[:-2], edges[1:-1], edges[2:]
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
    return np.asarray(triangles * 2 / (high - low), FLOAT32)


@declare(
    "LogMelSpectrogram",
    "x",
    "Samples on the last axis become `[bands, frames]`: the power on Slaney's mel scale, as a logarithm to base 10.",
    _SAMPLE_RATE,
    Attribute("frameLength", integer(2, 4096), 400, "The samples in a frame. The sound is mirrored at both ends."),
    Attribute("hopLength", POSITIVE, 160, "The samples between the middles of frames. Each whole hop has one frame."),
    Attribute("bands", integer(1, 1024), 80, "The number of mel bands."),
    Attribute("dynamicRange", NUMBER, None, "Values further than this below a spectrogram's largest are raised."),
)
def _log_mel_spectrogram(call: Call, x: Tensor) -> Tensor:
    if not x.sample_shape:
        raise ModelError("Expected an operand with its samples on a static axis, as SplitAudio gives them.")
    size, hop, count, axis = call["frameLength"], call["hopLength"], x.node.shape[-1], x.node.rank - 1
    least = max(size // 2 + 1, hop)
    checks = require(at_least(count, least), "Expected at least {} samples, but got {}.", least, count)
    places = absolute(iota(size=count + size - 1) - size // 2)
    mirrored = gather(
        checked(cast(x.node, FLOAT32), checks=checks), -absolute(places - (count - 1)) + (count - 1), axis
    )
    frames = windows(mirrored, axes=(axis,), window=(size,), strides=(hop,), dilations=(1,))
    spectrum = slice_axis(frames, axis, 0, count // hop) @ constant(_fourier_basis(size))
    real, imaginary = split(spectrum, axis + 1, [size // 2 + 1] * 2)
    power = (real * real + imaginary * imaginary) @ constant(_mel_filters(size, call["bands"], call["sampleRate"]))
    levels = log(maximum(power, _LEAST_POWER)) * (1 / math.log(10))
    if call["dynamicRange"] is not None:
        levels = maximum(levels, reduce(levels, "max", (axis, axis + 1)) - call["dynamicRange"])
    return x.holding(swap_last_axes(levels))
