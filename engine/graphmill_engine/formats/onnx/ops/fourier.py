"""Fast Fourier transforms on numpy arrays. numpy's own cannot be cancelled, so it is given only short lines."""

import math

import numpy as np

from graphmill_engine.core.blocks import block_size, spans
from graphmill_engine.core.node import Array, DType
from graphmill_engine.support.budget import reservations, reserve

_PURPOSE = "a Fourier transform"


def fast_transform(x: Array, inverse: bool) -> Array:
    """Along the axis before the last, which holds the real and imaginary parts."""
    if not x.size:
        return x
    reserve(x.nbytes, _PURPOSE)
    result, length = np.array(x, order="C"), x.shape[-2]
    lines = result.view(np.promote_types(x.dtype, np.complex64)).reshape(-1, length)
    for span in spans(len(lines), block_size() // length):
        part = lines[span]
        if length <= block_size():
            part[...] = np.fft.ifft(part) if inverse else np.fft.fft(part)
        elif inverse:
            _transform_long(np.conjugate(part, out=part)[0])
            np.divide(np.conjugate(part, out=part), length, out=part)
        else:
            _transform_long(part[0])
    return result


def _transform_long(line: Array) -> None:
    """In place."""
    rows = next(rows for rows in range(math.isqrt(len(line)), 0, -1) if len(line) % rows == 0)
    with reservations():
        if len(line) // rows <= max(block_size(), 2 * rows):
            _transform_as_grid(line, rows)
        else:
            _transform_by_chirp(line)


def _turns(numerators: Array, denominator: int, dtype: DType) -> Array:
    """The points that lie these fractions of a turn clockwise round the unit circle."""
    return np.exp(numerators * (-2j * math.pi / denominator)).astype(dtype)


def _transform_as_grid(line: Array, rows: int) -> None:
    """Cooley and Tukey's step: transform the columns of a grid, turn each element, and transform the rows."""
    columns = len(line) // rows
    with reservations():
        reserve(line.nbytes, _PURPOSE)
        grid, turned = line.reshape(rows, columns), np.empty((rows, columns), line.dtype)
        for span in spans(columns, block_size() // rows):
            angles = np.arange(rows)[:, None] * np.arange(span.start, span.stop)
            turned[:, span] = np.fft.fft(grid[:, span], axis=0) * _turns(angles, len(line), line.dtype)
        for span in spans(rows, block_size() // columns):
            line.reshape(columns, rows)[:, span] = np.fft.fft(turned[span]).T


def _transform_by_chirp(line: Array) -> None:
    """Bluestein's method, for a length with a large prime factor: a convolution, padded to a length that is a grid."""
    length = len(line)
    rows = _smooth_above(math.isqrt(2 * length) + 1)
    reserve((2 * rows * rows + length) * line.itemsize, _PURPOSE)
    chirp, (signal, kernel) = np.empty_like(line), np.zeros((2, rows * rows), line.dtype)
    for span in spans(length):
        # The square of the block's start may not fit in 64 bits.
        offsets = np.arange(span.stop - span.start)
        squares = span.start**2 % (2 * length) + offsets * (offsets + 2 * span.start)
        chirp[span] = _turns(squares % (2 * length), 2 * length, line.dtype)
    np.multiply(line, chirp, out=signal[:length])
    np.conjugate(chirp, out=kernel[:length])
    np.conjugate(chirp[:0:-1], out=kernel[1 - length :])
    _transform_as_grid(signal, rows)
    _transform_as_grid(kernel, rows)
    # The inverse transform is the conjugate of the transform of the conjugate.
    np.conjugate(np.multiply(signal, kernel, out=signal), out=signal)
    _transform_as_grid(signal, rows)
    np.multiply(np.conjugate(signal[:length], out=line), chirp, out=line)
    line /= len(signal)


def _smooth_above(least: int) -> int:
    """The least number from `least` up that has no prime factor above 5. numpy is quickest at such lengths."""
    return next(number for number in range(least, 2 * least + 1) if pow(30, number.bit_length(), number) == 0)
