"""Infinity at its best on a CPU: its ONNX engine, on a graph that is not quantized.

Its own graph optimizer is off. That fails with optimum 2.1, and the graph that it asks for runs slower.
"""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.processes import Running, free_port, launch
from tests import real_models

_SERVER = Path(__file__).parent / "peers/infinity_server.py"
_FILES = (
    "onnx/model.onnx",
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
_FLAGS = (
    "v2 --host 127.0.0.1 --url-prefix /v1 --device cpu --model-id . --engine optimum --pooling-method mean "
    "--onnx-do-not-prefer-quantized --onnx-disable-optimize --no-model-warmup --log-level warning"
)


def serve_minilm(
    home: Path, environment: Path, name: str, batch_size: int, core: int
) -> AbstractContextManager[Running]:
    """`environment` has peers/infinity_requirements.txt. The ONNX engine needs the model in a flat folder."""
    folder, cache, port = home / "infinity-model", home / "infinity-cache", free_port()
    if not folder.exists():
        folder.mkdir()
        for file in _FILES:
            shutil.copy(hf_hub_download(real_models.MINILM, file), folder / Path(file).name)
    command = [environment / "bin/python", _SERVER, folder, *_FLAGS.split()]
    command += ["--served-model-name", name, "--batch-size", batch_size, "--port", port]
    env = {
        "DO_NOT_TRACK": "1",
        "INFINITY_ANONYMOUS_USAGE_STATS": "0",
        "INFINITY_HOME": str(cache),
        "HF_HUB_OFFLINE": "1",
    }
    return launch(command, port, "/health", core, env)
