"""Tokenizes text and decodes pictures on threads, a little of each request at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from engines.cpu_threads import usable_cores
from engines.datatypes import Tensors
from engines.padding import join_rows
from engines.signature import Signature
from engines.task_spec import ImageSpec
from engines.tasks.text import Texts

T = TypeVar("T")

_MAX_THREADS = 8
_CHARACTERS_IN_A_TURN = 32 << 10
_TOKENS_LIKE_AN_IMAGE = 256


@dataclass(frozen=True)
class Rows:
    """A request's entries, checked."""

    lengths: Sequence[int]
    """The tokens in each. A picture counts as a fixed number."""
    tensors: Callable[[list[int]], Awaitable[Tensors]]
    """Returns the model's inputs for the entries with these indexes, which have one length."""


class Preparer:
    """Turns a request's text or pictures into a model's inputs, on threads. Call it on the event loop.

    Long texts and pictures have threads of their own, so that no short sentence waits for them.
    """

    def __init__(self) -> None:
        self._thread_count = min(usable_cores() + 1, _MAX_THREADS)
        self._text_threads = ThreadPoolExecutor(self._thread_count, "tokenizer")
        self._long_text_threads = ThreadPoolExecutor(max(self._thread_count // 2, 1), "long-texts")
        self._image_threads = ThreadPoolExecutor(self._thread_count, "images")

    async def texts(self, texts: Texts, signature: Signature) -> Rows:
        for end, characters in texts.turns(_CHARACTERS_IN_A_TURN):
            is_long = characters >= 2 * _CHARACTERS_IN_A_TURN
            await _on_thread(
                self._long_text_threads if is_long else self._text_threads, texts.tokenize_to, end
            )

        async def tensors(indexes: list[int]) -> Tensors:
            return texts.tensors(indexes, signature)

        return Rows(texts.lengths, tensors)

    async def images(self, spec: ImageSpec, files: Sequence[bytes], field: str) -> Rows:
        """Checks every header now. A picture is decoded only when its turn to run comes."""
        from engines.tasks.images import check_images, image_tensors

        await _on_thread(self._image_threads, check_images, files, field, spec)
        places = asyncio.Semaphore(self._thread_count)

        async def decoded(index: int) -> Tensors:
            async with places:
                return await _on_thread(
                    self._image_threads, image_tensors, files[index], f"{field}[{index}]", spec
                )

        async def tensors(indexes: list[int]) -> Tensors:
            return join_rows(await _gathered([decoded(index) for index in indexes]))

        return Rows([_TOKENS_LIKE_AN_IMAGE] * len(files), tensors)


async def _gathered(work: Sequence[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first error cancels the rest."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _on_thread(threads: ThreadPoolExecutor, function: Callable[..., T], *arguments: object) -> Awaitable[T]:
    return asyncio.get_running_loop().run_in_executor(threads, function, *arguments)
