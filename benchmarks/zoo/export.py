"""Makes the zoo's files, with requests and the original's answers. Runs in the exporters' venv.

python -m benchmarks.zoo.export FOLDER NAME...

Each model gets FOLDER/NAME, which holds `model/`, `inputs-N.npz` and `expected-N.npz`. The answers come from its
`reference.onnx`, if it has one.
"""

import shutil
import sys
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.zoo import models


def export(home: Path, name: str) -> None:
    draft = home / f"{name}.draft"
    shutil.rmtree(draft, ignore_errors=True)
    (draft / "model").mkdir(parents=True)
    requests = getattr(models, name.replace("-", "_"))(draft / "model")
    for number, request in enumerate(requests, 1):
        np.savez(draft / f"inputs-{number}.npz", **request)
    reference = draft / "reference.onnx"
    if (graph := reference if reference.exists() else draft / "model/model.onnx").exists():
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        for number, request in enumerate(requests, 1):
            answer = map(_as_array, session.run(names, request))
            np.savez(draft / f"expected-{number}.npz", **dict(zip(names, answer, strict=True)))
    draft.rename(home / name)


def _as_array(output: Any) -> np.ndarray:
    """Returns an output as an array. A ZipMap's classes become its columns."""
    if isinstance(output, list):
        return np.array([list(row.values()) for row in output], np.float32)
    return output


def main(home: Path, names: list[str]) -> None:
    for name in names:
        print(f"exporting {name}", file=sys.stderr)
        try:
            export(home, name)
        except Exception:  # One model that cannot be fetched must not cost the others.
            traceback.print_exc()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
