"""Collectives for short arrays, which take one round of messages for each doubling of workers."""

from collections.abc import Callable

import numpy as np

from strategies.transport import buffers

# Sends an array to a worker while it fills another array from a worker. None leaves a side out.
Swap = Callable[[np.ndarray, int | None, np.ndarray, int | None], None]


def all_reduce(
    array: np.ndarray, combine: np.ufunc, index: int, size: int, swap: Swap
) -> np.ndarray:
    """Combines by recursive doubling. Partners compute the same, so all end with the same bits."""
    result, incoming = buffers.take(array.size, array.dtype), np.empty_like(array)
    paired = 1 << (size.bit_length() - 1)
    if index >= paired:  # Those beyond a power of two hand their part over, and await the result.
        swap(array, index - paired, result, index - paired)
        return result
    extra = index + paired if index + paired < size else None
    with np.errstate(all="ignore"):
        if extra is not None:
            swap(array, None, incoming, extra)
            array = combine(array, incoming, out=result)
        for bit in range(paired.bit_length() - 1):
            partner = index ^ (1 << bit)
            swap(array, partner, incoming, partner)
            first, second = (array, incoming) if index < partner else (incoming, array)
            array = combine(first, second, out=result)
    if extra is not None:
        swap(result, extra, incoming, None)
    return result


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
