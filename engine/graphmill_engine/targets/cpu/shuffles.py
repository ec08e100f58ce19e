"""Moving values between the lanes of a square of vectors."""

from collections.abc import Callable, Sequence

from graphmill_engine.targets.cpu.ir import Value


def _exchanged(first: Value, second: Value, bit: int) -> tuple[Value, Value]:
    """Two vectors, with one bit of the lane's number swapped for the choice between them."""
    lanes, function = first.type.lanes, first.function
    low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
    high = [lanes + lane if lane & bit else lane + bit for lane in range(lanes)]
    return function.shuffle(first, low, second), function.shuffle(first, high, second)


def _bits(lanes: int) -> list[int]:
    return [1 << power for power in range(lanes.bit_length() - 1)]


def turned(vectors: Sequence[Value]) -> list[Value]:
    """The transpose of a square."""
    square = list(vectors)
    for bit in _bits(len(square)):
        for number in range(len(square)):
            if not number & bit:
                square[number], square[number | bit] = _exchanged(square[number], square[number | bit], bit)
    return square


def lane_sums(vectors: Sequence[Value]) -> Value:
    """The sum of each vector's lanes, as a vector. Their count is a power of two, and at most that of the lanes."""
    count = len(vectors)
    for bit in _bits(count):
        halves = [_exchanged(first, second, bit) for first, second in zip(vectors[::2], vectors[1::2], strict=True)]
        vectors = [low + high for low, high in halves]
    (sums,) = vectors
    while (half := sums.type.lanes // 2) >= count:
        sums = sums.function.shuffle(sums, range(half)) + sums.function.shuffle(sums, range(half, 2 * half))
    return sums


def across_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All of a vector's lanes combined, in each lane."""
    lanes = vector.type.lanes
    for bit in _bits(lanes):
        vector = combine(vector, vector.function.shuffle(vector, [lane ^ bit for lane in range(lanes)]))
    return vector
