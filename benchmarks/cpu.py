"""The benchmark that needs no GPU: the server on one core, and the load on another."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import door, engines, grpc_door, mixed, overhead, pipelines, report, text

_PARTS = {
    "minilm": overhead.minilm,
    "simulated": overhead.simulated_gpu,
    "large": overhead.large_tensors,
    "mixed-gpu": mixed.on_simulated_gpu,
    "mixed-cpu": mixed.on_cpu,
}
_ALL = ["door", "grpc", "engines", "pipelines", "text", *_PARTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", type=Path, required=True, help="an environment with peers/requirements.txt"
    )
    parser.add_argument(
        "--infinity", type=Path, required=True, help="an environment with peers/infinity_requirements.txt"
    )
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=_ALL, default=_ALL)
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or not all(map(shutil.which, ("wrk", "h2load", "cc"))):
        sys.exit(
            "this needs two cores, wrk, h2load and a C compiler (`apt-get install wrk nghttp2-client gcc`)"
        )
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    arguments.out.mkdir(parents=True, exist_ok=True)
    sections, rows = [f"{report.hardware()}. No GPU."], []
    with tempfile.TemporaryDirectory() as name:
        if "door" in arguments.only:
            cells = door.cells(Path(name))
            for cell in cells:
                print(f"{cell.title}...", file=sys.stderr)
                door.measure(cell, arguments.peers.absolute(), cores, arguments.rounds, arguments.seconds)
            sections.append(report.door_table(cells))
            rows += report.door_rows(cells)
            report.plot(cells, arguments.out / "performance.png")
        if "grpc" in arguments.only:
            table, targets = grpc_door.run(
                Path(name), arguments.peers.absolute(), cores, arguments.rounds, arguments.seconds
            )
            sections.append(table)
            rows += targets
        if "engines" in arguments.only:
            table, targets = engines.run(Path(name))
            sections.append(table)
            rows += targets
        if "pipelines" in arguments.only:
            peers = arguments.peers.absolute()
            table, targets = pipelines.run(Path(name), peers, cores, arguments.rounds, arguments.seconds)
            sections.append(table)
            rows += targets
        if "text" in arguments.only:
            infinity = arguments.infinity.absolute()
            table, targets = text.run(Path(name), infinity, cores, arguments.rounds, arguments.seconds)
            sections.append(table)
            rows += targets
        for part in [part for part in _PARTS if part in arguments.only]:
            print(f"{part}...", file=sys.stderr)
            rows += _PARTS[part](Path(name), cores, arguments.rounds, arguments.seconds)
    results = "\n\n".join([*sections, report.target_table(rows)])
    (arguments.out / "results.md").write_text(f"{results}\n")
    print(results)


if __name__ == "__main__":
    main()
