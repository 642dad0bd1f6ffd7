"""Orders a request's rows by length, and cuts them into pieces that each have one length."""

from collections import deque
from collections.abc import Sequence

from engines.signature import Signature


class Pieces:
    """Hands out the indexes of the rows, shortest first. Padding is left to the queue, which has the proof for it."""

    def __init__(self, lengths: Sequence[int], signature: Signature) -> None:
        self._lengths = lengths
        self._waiting = deque(sorted(range(len(lengths)), key=lengths.__getitem__))
        self._max_rows = signature.max_batch_size if signature.batching else 1

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def take(self, max_tokens: float) -> list[int]:
        """Returns at least one row."""
        piece = [self._waiting.popleft()]
        length = self._lengths[piece[0]]
        rows = min(self._max_rows, max_tokens / length)
        while len(piece) + 1 <= rows and self._waiting and self._lengths[self._waiting[0]] == length:
            piece.append(self._waiting.popleft())
        return piece
