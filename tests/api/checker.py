"""Follows TensorRT's objects through one module's syntax tree, and checks each use against the bindings."""

import ast
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tests.api.names import RECEIVERS, RTX_ONLY, UNBOUND_CALLBACKS
from tests.api.signatures import BUILTINS, is_tensorrt, named_type, overloads

# An expression's kind is its type, or a Member, or one of these, or None where nothing is known.
OTHER = "known not to be TensorRT's"
ANY = "annotated Any"
ABSENT = "rightly missing from this release"

_LITERALS = {ast.JoinedStr: str, ast.Tuple: tuple, ast.List: list, ast.ListComp: list}


@dataclass(frozen=True)
class Member:
    """The module, or a class or function in it."""

    value: Any
    label: str = ""


class Checker(ast.NodeVisitor):
    """Visiting an expression returns its kind."""

    def __init__(self, trt: Any, tree: ast.Module, *, is_rtx: bool) -> None:
        self.used: set[str] = set()
        self.faults: list[str] = []
        self.untraced: list[ast.Attribute] = []
        self._trt = trt
        self._excused = set() if is_rtx else RTX_ONLY
        self._locals: dict[str, Any] = {}
        self._fields: dict[str, Any] = {}
        self._probed = {
            node.args[1].value
            for node in ast.walk(tree)
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "hasattr"
            if isinstance(node.args[1], ast.Constant)
        }
        self.visit(tree)

    def generic_visit(self, node: ast.AST) -> Any:
        super().generic_visit(node)
        return _LITERALS.get(type(node))

    def visit_Constant(self, node: ast.Constant) -> Any:
        return None if node.value is None else type(node.value)

    def visit_Name(self, node: ast.Name) -> Any:
        return self._by_name(node.id, self._locals.get(node.id))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        if isinstance(owner, Member) or is_tensorrt(owner):
            return self._look_up(node, owner, node.attr)
        if owner is ABSENT:
            return ABSENT
        if owner is ANY:
            self._fault(node, f"name the class of `{ast.unparse(node.value)}` in RECEIVERS")
        elif owner is None:
            self.untraced.append(node)
        return self._by_name(node.attr, self._fields.get(ast.unparse(node)))

    def visit_Call(self, node: ast.Call) -> Any:
        callee, kinds = self.visit(node.func), list(map(self.visit, node.args))
        keywords = {keyword.arg: self.visit(keyword.value) for keyword in node.keywords}
        if not isinstance(callee, Member):
            name = ast.unparse(node.func)
            if name == "getattr" and len(kinds) == 2 and isinstance(kinds[0], Member):
                return kinds[0].value if hasattr(kinds[0].value, "__members__") else None
            if callee is ABSENT:
                return ABSENT
            return BUILTINS.get(name) or (OTHER if name.rpartition(".")[2][:1].isupper() else None)
        is_class = isinstance(callee.value, type)
        choices = overloads(callee.value.__init__ if is_class else callee.value)
        stars = [index for index, argument in enumerate(node.args) if isinstance(argument, ast.Starred)]
        kinds = kinds[callee.label.endswith(".__init__") : min(stars, default=None)]
        starred = bool(stars) or None in keywords
        keywords.pop(None, None)
        fitting = [choice for choice in choices if choice.takes(self._trt, kinds, keywords, starred=starred)]
        if choices and not fitting:
            self._fault(node, f"{callee.label} takes {' or '.join(choice.text for choice in choices)}")
        if is_class:
            return callee.value
        return named_type(self._trt, fitting[0].returns) if fitting else None

    def visit_Assign(self, node: ast.Assign) -> None:
        for target in node.targets:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                for element, value in zip(target.elts, node.value.elts, strict=False):
                    self._bind(element, self.visit(value))
            else:
                self._bind(target, self.visit(node.value))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        kind = self.visit(node.value) if node.value else None
        self._bind(node.target, kind if is_tensorrt(kind) else _annotated(node.annotation))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self._bind(node.target, kind := self.visit(node.value))
        return kind

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self._locals[node.name] = OTHER
        self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        outer = self._locals
        parameters = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
        self._locals = outer | {parameter.arg: _annotated(parameter.annotation) for parameter in parameters}
        self.generic_visit(node)
        self._locals = outer

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        outer, self._fields = self._fields, {}
        for base in node.bases:
            kind = self.visit(base)
            if kind is ANY:  # A base that arrives as a parameter: class Profiler(base) implements IProfiler.
                kind = self._locals[ast.unparse(base)] = self._look_up(
                    base, Member(self._trt), f"I{node.name}"
                )
            for method in node.body if isinstance(kind, Member) else ():
                if isinstance(method, ast.FunctionDef) and not method.name.startswith("_"):
                    self._check_callback(kind.value, method)
        for statement in node.body:
            self.visit(statement)
        self._fields = outer

    def _check_callback(self, base: type, method: ast.FunctionDef) -> None:
        label = f"{base.__name__}.{method.name}"
        self.used.add(label)
        if hasattr(base, method.name):
            counts = [len(choice.parameters) for choice in overloads(getattr(base, method.name))]
        elif label in UNBOUND_CALLBACKS and f"{method.name}\0".encode() in _binary(base.__module__):
            counts = [UNBOUND_CALLBACKS[label]]
        else:
            return self._fault(method, f"{label} is no callback: make it private, or see UNBOUND_CALLBACKS")
        if len(method.args.args) - 1 not in counts:
            self._fault(method, f"{label} is called with {counts[0]} arguments")

    def _by_name(self, name: str, known: Any) -> Any:
        if name == "shape" and known is None:  # Most shapes are tuples: only one annotated Any is Dims.
            return None
        if name.lstrip("_") == "trt":
            return Member(self._trt)
        if known in (None, ANY) and (class_name := RECEIVERS.get(name.lstrip("_"))):
            # A class that this release lacks is reported where the object is made.
            return named_type(self._trt, f"tensorrt.{class_name}") or ABSENT
        return known

    def _look_up(self, node: ast.AST, owner: Any, name: str) -> Any:
        holder = owner.value if isinstance(owner, Member) else owner
        label = name if holder is self._trt else f"{holder.__name__}.{name}"
        self.used.add(label)
        if not hasattr(holder, name):
            if not (self._excused & {label, label.partition(".")[0]} or name in self._probed):
                self._fault(node, f"{label} does not exist")
            return ABSENT
        value = getattr(holder, name)
        if not isinstance(value, property):
            return Member(value, label) if callable(value) else type(value)
        is_store = isinstance(getattr(node, "ctx", None), ast.Store)
        if (value.fset if is_store else value.fget) is None:
            self._fault(node, f"{label} cannot be {'set' if is_store else 'read'}")
            return None
        if is_store:
            return Member(value.fset, label)
        return next((named_type(self._trt, choice.returns) for choice in overloads(value.fget)), None)

    def _bind(self, target: ast.expr, kind: Any) -> None:
        if isinstance(target, ast.Name):
            self._locals[target.id] = kind
        elif isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
            if kind is not None:
                self._fields[ast.unparse(target)] = kind
        elif isinstance(setter := self.visit(target), Member):
            for choice in overloads(setter.value):
                if not choice.takes(self._trt, [None, kind][-len(choice.parameters) :], {}):
                    self._fault(target, f"{setter.label} is set with {choice.text}")

    def _fault(self, node: Any, message: str) -> None:
        if (fault := f"{node.lineno}: {message}") not in self.faults:
            self.faults.append(fault)


def _annotated(annotation: ast.expr | None) -> Any:
    if annotation is None:
        return None
    text = ast.unparse(annotation).removesuffix(" | None")
    return ANY if text == "Any" else BUILTINS.get(text.partition("[")[0], OTHER)


@cache
def _binary(module_name: str) -> bytes:
    return Path(sys.modules[module_name].__file__).read_bytes()
