"""Divides a model's requests between its default version and its canary."""

import random


class Split:
    """Gives the canary its share to within one request, at places that no caller's pattern can line up with.

    Each request adds to what the side with the smaller share is owed. That side takes a request once the debt
    reaches a threshold, which is then drawn anew.
    """

    def __init__(self, percent: float) -> None:
        self.percent = percent
        self._smaller_percent, self._is_canary_smaller = min(percent, 100 - percent), percent <= 50
        self._random = random.Random()  # Seeded here, since forked workers must not draw alike.
        self._owed = 0.0
        self._threshold = self._next_threshold()
        self._returned: list[bool] = []

    def draw(self) -> bool:
        """Returns whether the next request goes to the canary."""
        if self._returned:
            return self._returned.pop()
        self._owed += self._smaller_percent
        if self._owed < self._threshold:
            return not self._is_canary_smaller
        self._owed -= 100
        self._threshold = self._next_threshold()
        return self._is_canary_smaller

    def put_back(self, is_canary: bool) -> None:
        """Takes back a draw that no request used. It is the next one to be given."""
        self._returned.append(is_canary)

    def _next_threshold(self) -> float:
        return 100 * (1 - self._random.random())  # Above 0, so that 0 percent gives no request.
