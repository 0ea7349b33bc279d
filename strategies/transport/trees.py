"""Collectives whose rounds of messages grow with the logarithm of the number of workers."""

from collections.abc import Callable, Sequence

import numpy as np

from strategies.transport import buffers

_HALVED_FROM_BYTES = 64 << 10

# Sends an array to a worker while it fills another array from a worker. None leaves a side out.
Swap = Callable[[np.ndarray, int | None, np.ndarray, int | None], None]


def all_reduce(
    array: np.ndarray, combine: np.ufunc, index: int, size: int, swap: Swap
) -> np.ndarray:
    """Combines the workers' vectors. Partners compute the same, so all end with the same bits."""
    result, incoming = buffers.take(array.size, array.dtype), np.empty_like(array)
    paired = 1 << (size.bit_length() - 1)
    if index >= paired:  # Those beyond a power of two hand their part over, and await the result.
        swap(array, index - paired, result, index - paired)
        return result
    extra = index + paired if index + paired < size else None
    distances = [1 << bit for bit in range(paired.bit_length() - 1)]
    with np.errstate(all="ignore"):
        if extra is not None:
            swap(array, None, incoming, extra)
            array = combine(array, incoming, out=result)
        _in_rounds(array, result, incoming, combine, index, distances, swap)
    if extra is not None:
        swap(result, extra, incoming, None)
    return result


def _in_rounds(
    own: np.ndarray,
    result: np.ndarray,
    incoming: np.ndarray,
    combine: np.ufunc,
    index: int,
    distances: Sequence[int],
    swap: Swap,
) -> None:
    """Partners swap all of a short array. Of a long one, each combines half, as by Rabenseifner."""
    if not distances:
        return
    partner, is_halved = index ^ distances[0], own.nbytes >= _HALVED_FROM_BYTES
    kept = given = slice(None)
    if is_halved:
        halves = slice(own.size // 2), slice(own.size // 2, None)
        kept, given = halves if index < partner else halves[::-1]
    theirs = incoming[kept]
    swap(own[given], partner, theirs, partner)
    combine(*((own[kept], theirs) if index < partner else (theirs, own[kept])), out=result[kept])
    _in_rounds(result[kept], result[kept], theirs, combine, index, distances[1:], swap)
    if is_halved:
        swap(result[kept], partner, result[given], partner)


def all_gather(data: np.ndarray, index: int, size: int, swap: Swap) -> np.ndarray:
    """Gathers by Bruck's algorithm: each round doubles the rows known, counted from one's own."""
    known = np.empty((size, data.size), np.uint8)
    known[0], count = data, 1
    while count < size:
        new = min(count, size - count)
        swap(
            known[:new], (index - count) % size, known[count : count + new], (index + count) % size
        )
        count += new
    rows = buffers.take(known.size, np.uint8).reshape(known.shape)
    rows[index:], rows[:index] = known[: size - index], known[size - index :]
    return rows


def broadcast(data: np.ndarray, root: int, index: int, size: int, swap: Swap) -> None:
    """Fills `data` from the root. In each round, all who have it pass it to one who has not."""
    place = (index - root) % size
    for distance in (1 << bit for bit in range((size - 1).bit_length())):
        if place < distance and place + distance < size:
            swap(data, (index + distance) % size, data, None)
        elif distance <= place < 2 * distance:
            swap(data, None, data, (index - distance) % size)
