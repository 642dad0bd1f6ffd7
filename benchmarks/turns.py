"""Servers that are compared take short turns, frozen in between, so that a round's samples saw the same machine."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from signal import SIGCONT, SIGSTOP
from typing import TypeVar

import numpy as np

from benchmarks.processes import Running

T = TypeVar("T")

_DRAIN_S = 0.2


def freeze(server: Running, stack: ExitStack) -> None:
    """Stops the server and its children until the stack closes."""
    server.signal(SIGSTOP)
    stack.callback(server.signal, SIGCONT)


@contextmanager
def awake(server: Running) -> Iterator[None]:
    """Lets a frozen server run, and finish what the load left behind."""
    server.signal(SIGCONT)
    yield
    time.sleep(_DRAIN_S)
    server.signal(SIGSTOP)


def take_turns(
    servers: Mapping[str, Running], rounds: int, turn: Callable[[str, int], T]
) -> dict[str, list[T]]:
    """Calls `turn` with each frozen server's name and the round's number. Each round starts with another server."""
    results: dict[str, list[T]] = {name: [] for name in servers}
    for number in range(rounds):
        for name in np.roll(list(servers), number).tolist():
            with awake(servers[name]):
                results[name].append(turn(name, number))
    return results
