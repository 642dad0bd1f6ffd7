"""Tokenizes sentences and pairs of sentences, and truncates them as transformers does."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engines.datatypes import Tensors
from engines.errors import InputError
from engines.signature import Signature
from engines.task_spec import Side, TextSpec

MAX_TEXTS = 2048
MAX_TEXT_CHARACTERS = 1 << 20
MAX_REQUEST_CHARACTERS = 16 << 20
TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")

_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokens(NamedTuple):
    """One row of a batch, with its special tokens."""

    ids: list[int]
    type_ids: list[int]


class TextOptions(NamedTuple):
    """A request's choices. None leaves one to the model's files."""

    prompt: str | None = None
    prompt_name: str | None = None
    truncate: bool = True
    truncation_side: Side | None = None
    max_document_tokens: int | None = None


class _Part(NamedTuple):
    """A stretch of a row: special tokens, or the place of the first or the second text."""

    text: int | None
    tokens: Tokens


class TextEncoder:
    """Any number of threads may call it.

    It truncates by itself, since the tokenizer would keep every pairing of the parts that it cut off.
    """

    def __init__(self, tokenizer_file: Path, spec: TextSpec) -> None:
        from tokenizers import Tokenizer

        self._spec, self._tokenizer = spec, Tokenizer.from_file(str(tokenizer_file))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._single, self._pair = self._template("a"), self._template("a", "a")

    def prompt(self, options: TextOptions) -> str:
        """Returns the prefix of each text, or of the query."""
        if options.prompt is not None:
            if options.prompt_name is not None:
                raise InputError("give `prompt` or `prompt_name`, not both")
            _check_text(options.prompt, "`prompt`")
            return options.prompt
        if options.prompt_name is None:
            return self._spec.default_prompt
        if options.prompt_name not in self._spec.prompts:
            raise InputError(
                f"the model's files have no prompt called {options.prompt_name[:64]!r}; use one of "
                f'{list(self._spec.prompts)}, or give the prefix itself, as in "prompt": "query: "'
            )
        return self._spec.prompts[options.prompt_name]

    def split(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's ids, whole and with no special tokens. Other threads run meanwhile."""
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def row(self, ids: list[int], options: TextOptions, label: str, query: list[int] | None = None) -> Tokens:
        """Returns the row for a text, or for a query and a document. Errors call the text by `label`."""
        side = options.truncation_side or self._spec.truncation_side
        if options.max_document_tokens is not None:
            ids = _cut(ids, options.max_document_tokens, side)
        texts, template = ([ids], self._single) if query is None else ([query, ids], self._pair)
        specials = sum(len(part.tokens.ids) for part in template if part.text is None)
        lengths, limit = list(map(len, texts)), self._spec.max_tokens
        if (length := sum(lengths) + specials) > limit:
            if not options.truncate:
                raise InputError(
                    f"{label}{'' if query is None else ', with the query,'} has {length} tokens, and the model "
                    f'takes {limit}; shorten it, or send "truncate": true'
                )
            kept = _longest_first(lengths, max(limit - specials, 0))
            texts = [_cut(text, count, side) for text, count in zip(texts, kept, strict=True)]
        elif not length:
            raise InputError(f"{label} gives no token, and the model adds none of its own; send some text")
        row = Tokens([], [])
        for place, tokens in template:
            row.ids.extend(tokens.ids if place is None else texts[place])
            row.type_ids.extend(tokens.type_ids if place is None else tokens.type_ids[:1] * len(texts[place]))
        return row

    def _template(self, *texts: str) -> list[_Part]:
        """Finds where the tokenizer puts its special tokens, and which type it gives to each text."""
        encoding, parts = self._tokenizer.encode(*texts), []
        tokens = zip(encoding.sequence_ids, encoding.ids, encoding.type_ids, strict=True)
        for place, stretch in groupby(tokens, key=lambda token: token[0]):
            _, ids, type_ids = map(list, zip(*stretch, strict=True))
            parts.append(
                _Part(place, Tokens(ids, type_ids if self._spec.has_token_types else [0] * len(ids)))
            )
        return parts


class Texts:
    """A request's texts, checked against the limits and then tokenized a few at a time, by one thread at a time."""

    def __init__(
        self, encoder: TextEncoder, texts: Sequence[str], field: str, options: TextOptions, query: str | None
    ) -> None:
        """With a query, each text is a document that is paired with it. Errors call the list by `field`."""
        self._encoder, self._texts, self._field, self._options = encoder, texts, field, options
        self._prompt, self._query = encoder.prompt(options), None
        _check_texts(texts, field, self._prompt)
        if query is not None:
            _check_text(query, "`query`")
            self._prompt, self._query = "", self._prompt + query
        self._query_ids: list[int] | None = None
        self._rows: list[Tokens] = []

    @property
    def lengths(self) -> list[int]:
        """The tokens in each row that has been tokenized."""
        return [len(row.ids) for row in self._rows]

    def turns(self, max_characters: float) -> Iterator[tuple[int, int]]:
        """Cuts the texts into stretches of about that size. Yields where each ends, and its characters."""
        characters = len(self._query or "")
        for end, text in enumerate(self._texts, 1):
            characters += len(self._prompt) + len(text)
            if characters >= max_characters or end == len(self._texts):
                yield end, characters
                characters = 0

    def tokenize_to(self, end: int) -> None:
        encoder, start = self._encoder, len(self._rows)
        if self._query is not None and self._query_ids is None:
            (self._query_ids,) = encoder.split([self._query])
        for index, ids in enumerate(
            encoder.split([self._prompt + text for text in self._texts[start:end]]), start
        ):
            self._rows.append(encoder.row(ids, self._options, f"{self._field}[{index}]", self._query_ids))

    def tensors(self, indexes: Sequence[int], signature: Signature) -> Tensors:
        """Returns a model's inputs for the rows with these indexes, which have one length."""
        tensors, rows = {}, [self._rows[index] for index in indexes]
        for spec in signature.inputs:
            if spec.name == "attention_mask":
                tensors[spec.name] = np.ones((len(rows), len(rows[0].ids)), spec.type.dtype)
            else:
                values = [row.ids if spec.name == "input_ids" else row.type_ids for row in rows]
                tensors[spec.name] = np.array(values, spec.type.dtype)
        try:
            signature.check(tensors)
        except InputError as error:
            for index in indexes if len(indexes) > 1 else ():  # Raises for the row that is at fault.
                self.tensors([index], signature)
            raise InputError(f"{self._field}[{indexes[0]}] does not fit the model: {error}") from None
        return tensors


def _check_texts(texts: Sequence[str], field: str, prompt: str) -> None:
    """Raises InputError for texts that are past a limit, or are not text. This tokenizes nothing."""
    if not 0 < len(texts) <= MAX_TEXTS:
        raise wrong_count(len(texts), field)
    if (size := sum(map(len, texts)) + len(texts) * len(prompt)) > MAX_REQUEST_CHARACTERS:
        raise InputError(
            f"`{field}` has {size:,} characters in all, and the limit is {MAX_REQUEST_CHARACTERS:,}; split the "
            "request"
        )
    for index, text in enumerate(texts):
        _check_text(text, f"{field}[{index}]")


def wrong_count(count: int, field: str) -> InputError:
    return InputError(f"`{field}` has {count:,} entries; send from 1 to {MAX_TEXTS:,} in a request")


def _check_text(text: str, label: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(
            f"{label} has {len(text):,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}; shorten it"
        )
    if not text.isascii() and (found := _SURROGATE.search(text)):
        raise InputError(
            f"{label} has half of a UTF-16 pair at character {found.start()}, as when an emoji is cut in two; "
            "cut text between whole characters"
        )


def _cut(ids: list[int], count: int, side: Side) -> list[int]:
    return ids[:count] if side == "right" else ids[max(len(ids) - count, 0) :]


def _longest_first(lengths: Sequence[int], room: int) -> list[int]:
    """Shares the room between texts that do not fit. The shorter keeps up to half, and the longer has the rest."""
    if len(lengths) == 1:
        return [room]
    for_shorter = min(*lengths, room // 2)
    shares = [for_shorter, room - for_shorter]
    return shares if lengths[0] <= lengths[1] else shares[::-1]
