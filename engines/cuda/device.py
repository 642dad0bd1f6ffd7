"""The calls that a runner makes on a GPU. Every one raises DeviceError on failure."""

from abc import ABC, abstractmethod
from typing import NewType, Self

from engines.datatypes import Array

Stream = NewType("Stream", int)
"""The driver's own handle, which TensorRT takes as it is."""
Event = NewType("Event", int)


class Device(ABC):
    """One GPU's primary context, shared by every runner in the process.

    Contexts belong to threads, so every call happens inside `with device:`. No thread can then end with
    one pushed, which aborts the process. Handles are plain integers: a traceback keeps nothing alive.
    """

    def __enter__(self) -> Self:
        self.push()
        return self

    def __exit__(self, *_: object) -> None:
        self.pop()

    @abstractmethod
    def push(self) -> None: ...

    @abstractmethod
    def pop(self) -> None: ...

    @abstractmethod
    def release(self) -> None:
        """Gives up the context. Called outside `with`."""

    @abstractmethod
    def allocate(self, size_bytes: int) -> int:
        """The driver aligns it to 256 bytes, as TensorRT needs."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def allocate_pinned(self, size_bytes: int) -> Array:
        """Page-locked bytes. Views of them must not be touched after `free_pinned`."""

    @abstractmethod
    def free_pinned(self, memory: Array) -> None: ...

    @abstractmethod
    def upload(self, address: int, pinned: Array, stream: Stream) -> None: ...

    @abstractmethod
    def download(self, pinned: Array, address: int, stream: Stream) -> None: ...

    @abstractmethod
    def create_stream(self) -> Stream:
        """One that does not synchronise with the default stream."""

    @abstractmethod
    def destroy_stream(self, stream: Stream) -> None: ...

    @abstractmethod
    def synchronize(self, stream: Stream) -> None: ...

    @abstractmethod
    def create_event(self) -> Event: ...

    @abstractmethod
    def destroy_event(self, event: Event) -> None: ...

    @abstractmethod
    def record(self, event: Event, stream: Stream) -> None: ...

    @abstractmethod
    def wait_for(self, event: Event, stream: Stream) -> None:
        """Holds back the stream's later work until the event has happened. Returns at once."""
