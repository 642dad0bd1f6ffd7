"""Reads options as people type them, on a command line, in a form or in the environment."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, get_origin

import pydantic
from pydantic import AfterValidator, BeforeValidator

from converters.errors import OptionError
from engines.signature import Range
from engines.sizes import parse_size

_LARGEST = 2**31 - 1
_NUMBER = re.compile(r"-?\d{1,19}", re.ASCII)
_NUMBER_FORMS = {
    "int_parsing": "write a whole number in digits, like 16",
    "float_parsing": "write a number in digits, like 0.5",
}


def _size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def user_path(given: str | Path) -> Path:
    """Expands `~`. An unknown user's `~name` stays unchanged, where pathlib's `expanduser` would raise."""
    return Path(os.path.expanduser(given))


Folder = Annotated[Path, AfterValidator(lambda path: user_path(path).absolute())]
Size = Annotated[int, BeforeValidator(_size)]
Flag = Annotated[bool, BeforeValidator(_word)]
any_case = BeforeValidator(_word)


class Options(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True):
    """Fields declared once, from which flags, form fields and environment variables derive."""

    @classmethod
    def check_names(cls, names: Iterable[str]) -> None:
        for name in names:
            if name not in cls.model_fields:
                close = difflib.get_close_matches(name[:64].lower(), cls.model_fields, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"use {', '.join(cls.model_fields)}"
                raise OptionError(f"unknown option {name[:64]!r}; {hint}")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        cls.check_names(given)
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            message = fault["msg"].removeprefix("Value error, ")
            if fault["type"] in _NUMBER_FORMS:
                message = _NUMBER_FORMS[fault["type"]]
            if fault["type"] != "value_error":
                message = f"{message[0].lower()}{message[1:]}, not {str(fault['input'])[:40]!r}"
            raise OptionError(f"{fault['loc'][0]}: {message}" if fault["loc"] else message) from None

    @classmethod
    def from_environment(cls, given: Mapping[str, Any]) -> Self:
        """Parses the given options, and takes the rest from TRTSERVE_<NAME>, where `;` separates repeated values."""
        found: dict[str, Any] = {}
        for name in cls.model_fields:
            if text := os.environ.get(f"TRTSERVE_{name.upper()}", "").strip():
                found[name] = [*filter(str.strip, text.split(";"))] if cls.is_repeatable(name) else text
        try:
            return cls.parse(found | dict(given))
        except OptionError as error:
            if (name := str(error).partition(":")[0]) in found and name not in given:
                raise OptionError(f"TRTSERVE_{name.upper()}{str(error).removeprefix(name)}") from None
            raise

    @classmethod
    def is_flag(cls, name: str) -> bool:
        return cls.model_fields[name].annotation in (bool, Flag | None)

    @classmethod
    def is_repeatable(cls, name: str) -> bool:
        return name in cls.model_fields and get_origin(cls.model_fields[name].annotation) is tuple


def split_assignment(text: str, example: str) -> tuple[str, str]:
    """Splits at the last `=`, since a tensor's name may hold anything."""
    name, _, value = text.rpartition("=")
    if not name.strip():
        raise ValueError(f"{text[:80]!r} names nothing; write it like {example}")
    return name.strip(), value


def parse_ranges(text: str, example: str, *, signed: bool = False) -> tuple[Range, ...]:
    """Parses `2x3` or `1x1:2x3:8x9` into one range for each position."""
    corners = [[part.strip() for part in re.split("[xX\u00d7]", corner)] for corner in text.split(":")]
    if len(corners) not in (1, 3) or not all(_NUMBER.fullmatch(p) for corner in corners for p in corner):
        raise ValueError(f"cannot read {text[:80]!r}; give one value or MIN:OPT:MAX, like {example}")
    if len({len(corner) for corner in corners}) > 1:
        raise ValueError(f"MIN, OPT and MAX in {text[:80]!r} must have the same number of dimensions")
    numbers = [[int(part) for part in corner] for corner in corners * (3 // len(corners))]
    ranges = tuple(Range(*sizes) for sizes in zip(*numbers, strict=True))
    if any(not r.min <= r.opt <= r.max for r in ranges):
        raise ValueError(f"{text[:80]!r} must keep MIN <= OPT <= MAX in every dimension")
    low, high = (-(2**63), 2**63 - 1) if signed else (0, _LARGEST)
    if any(r.min < low or r.max > high for r in ranges):
        raise ValueError(f"the numbers in {text[:80]!r} must be from {low} to {high}; a range is MIN:OPT:MAX")
    return ranges
