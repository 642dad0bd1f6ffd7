"""Has a process of its own export safetensors to ONNX, so that PyTorch's memory and libraries stay out of the build."""

import json
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from converters.child import memory_left_bytes, report_progress
from converters.errors import TaskError
from converters.files.read import read_local
from converters.model_files import SAFETENSORS, SAFETENSORS_INDEX
from converters.process import Monitor, run_isolated
from converters.source import Source, lookalike
from converters.tasks.companions import Companions, ModelConfig
from engines.task_spec import TaskSpec

_PACKAGES = ("torch", "transformers", "onnxscript")
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
_NAMES_OTHER_FILES = ("_file", "_files", "transformers_weights", "attn_implementation", "_internal")
"""The ends of the keys by which a config could have transformers load other files, or kernels from the hub."""


def export(source: Source, task: TaskSpec | None, folder: Path) -> Source:
    """Writes model.onnx into the empty folder, and the tokenizer of a model of text. Returns the graph."""
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise TaskError(
            f"the model has no ONNX file, and making one from {source.name} needs {', '.join(missing)}; run "
            "`pip install 'trtserve[export]'` where the model is built"
        )
    files = Companions(source.companions)
    if files.read("config.json", ModelConfig).quantization_config is not None:
        raise TaskError("config.json says that the weights are quantized; give the model in floats")
    report_progress("exporting", 0.03)
    _lay_out(source, files, pretrained := folder / "pretrained")
    run_isolated(
        "export_pretrained",
        (pretrained, task, graph := folder / "model.onnx"),
        Monitor(log=lambda line: print(line, flush=True)),
        math.inf,  # The build's own limit ends this process too.
        environment=_ENVIRONMENT,
        memory_bytes=memory_left_bytes(),
    )
    return read_local(graph)


def _lay_out(source: Source, files: Companions, folder: Path) -> None:
    """Makes the folder that transformers reads. It holds no code and no pickle, whatever came with the model."""
    folder.mkdir()
    for name, path in {source.name: source.graph, **source.weights}.items():
        if name != SAFETENSORS_INDEX:
            what, fix = lookalike(path) or ("not a safetensors file", "download it again")
            if what != "a safetensors file":
                raise TaskError(f"{name!r} is {what}. To fix this, {fix}")
            (folder / name).symlink_to(path.absolute())
    if source.name != SAFETENSORS:
        index = Companions({source.name: source.graph}).read(source.name, dict[str, dict[str, Any]])
        if missing := sorted(set(map(str, index.get("weight_map", {}).values())) - source.weights.keys()):
            raise TaskError(f"the weight file {missing[0]!r}, which {source.name} names, is missing")
        (folder / source.name).write_text(json.dumps(index))
    for name, path in files.paths.items():
        if name in ("config.json", "tokenizer_config.json", "special_tokens_map.json"):
            files.read(name, dict[str, Any])
            given = json.loads(files.text(name))
            kept = {key: value for key, value in given.items() if not key.endswith(_NAMES_OTHER_FILES)}
            (folder / name).write_text(json.dumps(kept))
        elif name.endswith(".model"):
            (folder / name).symlink_to(path.absolute())
        elif "/" not in name:
            (folder / name).write_text(files.text(name), "utf-8")
