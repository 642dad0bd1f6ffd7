"""Progress bars, tables and summaries. Names from a model are printed as text, never as markup."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from converters.left_out import MUCH_ON_CPU, describe_causes, describe_share
from converters.process import Monitor, Progress
from converters.recipe import EIGHT_BITS
from converters.report import describe_verdict
from engines.plan import LeftOut
from engines.sizes import format_size

_MAX_SEGMENTS_SHOWN = 5


def printable(value: object) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Shows a bar on standard error, or a line for each stage where that is not a terminal."""
    console, stages = Console(stderr=True), [""]
    columns = TextColumn("{task.description:16}", markup=False), BarColumn(), TaskProgressColumn()
    with Bar(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=1)

        def advance(stage: str, fraction: float) -> None:
            bar.update(task, description=printable(stage), completed=fraction)
            if stage != stages[-1] and not console.is_terminal:
                print(f"{printable(stage)}...", file=sys.stderr)
            stages[-1] = stage

        yield advance


@contextmanager
def build_monitor(*, show_log: bool) -> Iterator[Monitor]:
    """Shows a build's progress. The log is shown with `show_log`, and otherwise only if the build fails."""
    lines: list[str] = []
    try:
        with progress_bar() as advance:
            yield Monitor(
                advance, (lambda line: print(printable(line), file=sys.stderr)) if show_log else lines.append
            )
    except Exception:
        print(*map(printable, lines[-20:]), sep="\n", file=sys.stderr)
        raise


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, show_header=any(columns))
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_summary(status: Mapping[str, Any]) -> None:
    """Prints the `engine` and `verification` of a version's status."""
    engine, verification = status["engine"], status["verification"]
    origin = "from the cache" if engine["cache_hit"] else f"built in {engine['build_seconds']:g} s"
    batching = f"callers share batches of up to {engine['max_batch_size']} rows"
    rows = [
        *warning_rows(engine),
        *_task_rows(engine),
        ("engine", f"{engine['key']}, {format_size(engine['size_bytes'])}, {origin}"),
        ("builder", f"{engine['builder']}, target {engine['target']}"),
        ("runs on", status["runs_on"] + (" (the CPU)" if status["runs_on"] == "onnxruntime" else "")),
        *(("input", f"{name} from {r['min']} to {r['max']}") for name, r in engine["ranges"].items()),
        *([("activations", format_size(size))] if (size := engine.get("activation_bytes")) else []),
        ("batching", batching if engine["batching"] else f"no: {engine['batching_reason']}"),
        *_padding_rows(engine),
        *_precision_rows(engine),
        ("check", describe_verdict(verification)),
        *split_rows(engine),
    ]
    print_table(("", ""), rows)


def _task_rows(engine: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if task := engine.get("task"):  # An older server gives none.
        known = [(key, value) for key, value in task.items() if value not in (None, "", {})]
        details = ", ".join(f"{key} {value}" for key, value in known if key not in ("kind", "takes"))
        yield "task", f"{task['kind']} {task['takes']}: {details}"


def _padding_rows(engine: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if engine["batching"] and "padding" in engine:  # An older server does not say.
        shared = "requests of different lengths share batches"
        yield "padding", shared if engine["padding"] else f"no: {engine['padding_reason']}"


def _precision_rows(engine: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if engine["lowered_nodes"]:
        yield "precision", f"{engine['lowered_nodes']} nodes in {engine['precision']}"
    title = f"  not {engine['precision']}" if engine["precision"] in EIGHT_BITS else "  in FP32"
    yield from ((title, cause) for cause in _causes(engine["kept_in_fp32"]))


def warning_rows(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    share = report.get("tensorrt_share")  # An older server gives none.
    if share is not None and 1 - share >= MUCH_ON_CPU and _left_out(report):
        yield "warning", f"{describe_share(share)}; see what is left out, below"


def split_rows(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    segments = report["segments"]
    if len(segments) <= _MAX_SEGMENTS_SHOWN:
        yield from (("segment", f"{segment['nodes']} nodes in {segment['backend']}") for segment in segments)
    else:
        for backend in dict.fromkeys(segment["backend"] for segment in segments):
            sizes = [segment["nodes"] for segment in segments if segment["backend"] == backend]
            yield "segments", f"{len(sizes)} in {backend}, with {sum(sizes):,} nodes"
    if left_out := _left_out(report):
        if (share := report.get("tensorrt_share")) is not None:
            yield "work", describe_share(share)
        yield from (("  left out", cause) for cause in _causes(left_out))
    yield from (("repair", repair) for repair in report["repairs"])
    yield from (("note", note) for note in report["notes"])


def _left_out(report: Mapping[str, Any]) -> list[Any]:
    return [entry for segment in report["segments"] for entry in segment.get("left_out", ())]


def _causes(entries: Sequence[Mapping[str, str]]) -> list[str]:
    return describe_causes(msgspec.convert(entries, list[LeftOut]))


def tensor_rows(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(side, _tensor(tensor)) for side in ("input", "output") for tensor in report[f"{side}s"]]


def _tensor(tensor: dict[str, Any]) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in tensor["shape"] or ())
    shape = "of any shape" if tensor["shape"] is None else f"[{sizes}]"
    return f"{tensor['name']}: {tensor['datatype']} {shape}"
