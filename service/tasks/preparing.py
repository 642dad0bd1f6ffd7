"""Tokenizes text and decodes pictures on threads, a little of each request at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from engines.cpu_threads import usable_cores
from engines.datatypes import Tensors
from engines.signature import Signature
from engines.task_spec import ImageSpec
from engines.tasks.pieces import joined
from engines.tasks.text import TextEncoder, TextOptions, check_text, check_texts, text_tensors

T = TypeVar("T")

_MAX_THREADS = 8
_CHARACTERS_IN_A_TURN = 32 << 10
_MAX_INLINE_BYTES = 512
"""A lone text this short is tokenized on the event loop, since the hop to a thread would cost as much."""
_TOKENS_LIKE_AN_IMAGE = 256


@dataclass(frozen=True)
class Rows:
    """A request's entries, checked."""

    lengths: Sequence[int]
    """The tokens in each. A picture counts as a fixed number."""
    tensors: Callable[[list[int]], Awaitable[Tensors]]
    """Returns the model's inputs for the entries with these indexes, which have one length."""


class Preparer:
    """Used on the event loop. Long texts and pictures have threads of their own, so no sentence waits for them."""

    def __init__(self) -> None:
        self._thread_count = min(usable_cores() + 1, _MAX_THREADS)
        self._text_threads = ThreadPoolExecutor(self._thread_count, "tokenizer")
        self._long_text_threads = ThreadPoolExecutor(max(self._thread_count // 2, 1), "long-texts")
        self._image_threads = ThreadPoolExecutor(self._thread_count, "images")

    async def texts(
        self,
        encoder: TextEncoder,
        signature: Signature,
        texts: Sequence[str],
        field: str,
        options: TextOptions,
        query: str | None = None,
    ) -> Rows:
        """With a query, each text is a document that is paired with it. Errors call the list by `field`."""
        prompt, query_ids = encoder.prompt(options), None
        check_texts(texts, field, prompt)
        if query is not None:
            check_text(query, "`query`")
            (query_ids,) = await _on(self._threads_for(len(prompt + query)), encoder.split, [prompt + query])
            prompt = ""
        if len(texts) == 1 and len((prompt + texts[0]).encode()) <= _MAX_INLINE_BYTES:
            rows = encoder.rows(texts, range(1), field, options, prompt, query_ids)
        else:
            rows = []
            for turn in _turns(texts, len(prompt)):
                threads = self._threads_for(sum(len(prompt) + len(texts[index]) for index in turn))
                rows += await _on(threads, encoder.rows, texts, turn, field, options, prompt, query_ids)

        async def tensors(indexes: list[int]) -> Tensors:
            return text_tensors(rows, indexes, field, signature)

        return Rows([len(row.ids) for row in rows], tensors)

    def _threads_for(self, characters: int) -> ThreadPoolExecutor:
        return self._text_threads if characters < 2 * _CHARACTERS_IN_A_TURN else self._long_text_threads

    async def images(self, spec: ImageSpec, files: Sequence[bytes], field: str) -> Rows:
        """Checks every header now. A picture is decoded only when its turn to run comes."""
        from engines.tasks.images import check_images, image_tensors

        await _on(self._image_threads, check_images, files, field, spec)
        places = asyncio.Semaphore(self._thread_count)

        async def decoded(index: int) -> Tensors:
            async with places:
                return await _on(self._image_threads, image_tensors, files[index], f"{field}[{index}]", spec)

        async def tensors(indexes: list[int]) -> Tensors:
            return joined(await _gathered([decoded(index) for index in indexes]))

        return Rows([_TOKENS_LIKE_AN_IMAGE] * len(files), tensors)


async def _gathered(work: Sequence[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first error cancels the rest."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _on(threads: ThreadPoolExecutor, function: Callable[..., T], *arguments: object) -> Awaitable[T]:
    return asyncio.get_running_loop().run_in_executor(threads, function, *arguments)


def _turns(texts: Sequence[str], prompt_characters: int) -> Iterator[range]:
    """Cuts the indexes into stretches that each take a thread a few milliseconds."""
    start = characters = 0
    for end, text in enumerate(texts, 1):
        characters += prompt_characters + len(text)
        if characters >= _CHARACTERS_IN_A_TURN or end == len(texts):
            yield range(start, end)
            start, characters = end, 0
