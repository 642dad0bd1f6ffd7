"""The Python entry points."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from converters.converter import Conversion
from converters.errors import OptionError
from converters.host import HostOptions
from converters.hub import local_path
from converters.process import Monitor
from converters.recipe import Recipe
from converters.session import Session
from engines.loading import open_runner

logger = logging.getLogger("trtserve")

_Path: TypeAlias = str | os.PathLike[str]


def convert(path: _Path | Sequence[_Path], **options: Any) -> Conversion:
    """Builds a model into the cache, or finds it there, and returns its plan.

    The model is an ONNX file, a Hugging Face folder, hf://OWNER/REPO, or a Caffe or Caffe2 pair of paths.
    Takes the build options, and `data_dir`, `backend`,
    `cache_size`, `build_memory`, `build_timeout`, `step_timeout` and `plugin`.
    """
    from converters.files.folder import read_given

    host = HostOptions.from_environment({n: options.pop(n) for n in HostOptions.model_fields if n in options})
    if not isinstance(samples := options.pop("samples", None), str | os.PathLike | None):
        raise OptionError("samples is the path of an .npz file; write one with np.savez(path, NAME=array)")
    recipe = Recipe.parse(options)
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if len(paths) not in (1, 2):
        raise OptionError("give one ONNX file or folder, or the two files of a Caffe or Caffe2 model")
    source = read_given([local_path(each, recipe.task) for each in paths], recipe.task)
    source = source.with_samples(None if samples is None else Path(samples))
    with host.converter(serving=False).convert(source, recipe, Monitor(log=logger.debug)) as conversion:
        if warning := conversion.fallback_warning:
            logger.warning("%s", warning)
        return conversion


@contextmanager
def load(plan: Conversion) -> Iterator[Session]:
    """Loads a plan for the length of a `with` block. A plan that has left the cache is built again."""
    if not isinstance(plan, Conversion):
        raise TypeError("load takes the plan that trtserve.convert returns")
    target, job = plan.converter.target, plan.job
    if target.flavour is not None and target.runs_on == "onnxruntime":
        logger.warning("%s", target.describe())
    monitor = Monitor(log=logger.debug)
    with (
        plan.converter.load(job.source, job.recipe, monitor, open_runner) as (conversion, runner),
        closing(Session(runner, conversion)) as session,
    ):
        yield session
