"""Reads the signatures that pybind11 writes into docstrings, and matches calls against them."""

import ast
import re
from dataclasses import dataclass
from functools import reduce
from typing import Any

_ACCEPTS = {
    "bool": (bool,),
    "buffer": (bytes, bytearray, memoryview),
    "float": (float, int),
    "int": (int, bool),
    "list": (list, tuple),
    "sequence": (list, tuple),
    "str": (str, bytes),
    "supportsfloat": (float, int),
    "supportsint": (int, bool),
    "tuple": (tuple,),
}
BUILTINS = {kind.__name__: kind for kinds in _ACCEPTS.values() for kind in kinds}


@dataclass(frozen=True)
class Overload:
    text: str
    parameters: dict[str, str]
    """Names and annotations, without `self`."""
    required: int
    returns: str

    def takes(self, trt: Any, kinds: list[Any], keywords: dict[str, Any], *, starred: bool = False) -> bool:
        """`kinds` are the types of the positional arguments, up to the first starred one."""
        names = list(self.parameters)
        if len(kinds) > len(names) or not keywords.keys() <= set(names[len(kinds) :]):
            return False
        given = dict(zip(names, kinds, strict=False)) | keywords
        if not starred and not given.keys() >= set(names[: self.required]):
            return False
        return all(_fits(trt, kind, self.parameters[name]) for name, kind in given.items())


def overloads(function: Any) -> list[Overload]:
    found = []
    # An enum's default prints as <Name.MEMBER: 0>, and an unbound class as a C++ name.
    text = re.sub(r"<[\w.]+: -?\d+>", "0", function.__doc__ or "").replace("::", ".")
    for arguments, returns in re.findall(r"(?m)^(?:\d+\. )?\w*\((.*)\) -> (.+)$", text):
        try:
            parsed = ast.parse(f"def _({arguments}): ...").body[0].args
        except SyntaxError:
            return []
        typed = {a.arg: ast.unparse(a.annotation) for a in parsed.args if a.annotation and a.arg != "self"}
        short = re.sub(r"tensorrt\w*\.", "", f"({arguments})")
        found.append(Overload(short, typed, len(typed) - len(parsed.defaults), returns))
    return found


def named_type(trt: Any, annotation: str) -> type | None:
    path = re.sub(r"^(tensorrt\w*\.)+", "", annotation)
    if path == annotation:
        return BUILTINS.get(annotation.partition("[")[0].lower())
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), trt)


def is_tensorrt(kind: Any) -> bool:
    return isinstance(kind, type) and kind.__module__.startswith("tensorrt")


def _fits(trt: Any, kind: Any, annotation: str) -> bool:
    """True wherever either side is unknown."""
    if not isinstance(kind, type):
        return True
    if is_tensorrt(wanted := named_type(trt, annotation)):
        return issubclass(kind, wanted) or (wanted is trt.Dims and kind in (list, tuple))
    accepted = _ACCEPTS.get(re.split(r"\[| \|", annotation)[0].rpartition(".")[2].lower())
    if accepted is None or kind in accepted:
        return True
    return (kind is trt.Dims and list in accepted) or (kind is trt.IHostMemory and bytes in accepted)
