"""Starts the instances of a Python model from `--model-repository`, and makes a Model of them."""

import asyncio
import contextvars
import json
import logging
import os
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from msgspec import structs

import service
from converters.errors import ConversionError
from service.inference.leases import Leases, ServedVersion, VersionId
from service.inference.python_instance import Code, Instance
from service.inference.python_model import DynamicBatching, PythonModel
from service.lifecycle.activity import Activity
from service.lifecycle.loaded import LoadedVersion, check_labels
from service.settings import Settings
from service.store.labels import Labels
from service.store.records import ModelConfig, VersionRecord
from service.telemetry.counts import Counts
from service.telemetry.ledger import Ledger
from service.triton.declared import declared_wire
from service.triton.python_config import InstanceSpec, completed_config, full_config, placements
from service.triton.python_files import Stamps, changed_files, file_stamps
from service.triton.signature import Wire

logger = logging.getLogger("trtserve")

_SECRETS = ("TRTSERVE_ADMIN_TOKEN", "TRTSERVE_API_KEY")


class PythonLoader:
    """`load` blocks, and any number of threads may call it."""

    def __init__(
        self,
        leases: Leases,
        settings: Settings,
        ledger: Ledger,
        gpus: Sequence[int],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        """`gpus` are those that this server uses."""
        self._leases, self._settings, self._ledger, self._gpus, self._loop = (
            leases,
            settings,
            ledger,
            gpus,
            loop,
        )

    def load(self, record: VersionRecord, labels: Labels, activity: Activity) -> LoadedVersion:
        assert record.config is not None
        code = self._code(record)
        config = self._filled(record, record.config)
        places = placements(config.document)
        groups = record.config.document.get("instance_group", [])
        if not self._gpus and any(group.get("kind") == "KIND_GPU" for group in groups):
            logger.warning("%s: KIND_GPU is not honoured, since this server uses no GPU", record.name)
        if "EXECUTION_ENV_PATH" in config.document["parameters"] and not self._settings.python_of(
            record.name
        ):
            logger.warning(
                "%s: EXECUTION_ENV_PATH is not honoured; unpack that environment, and start with --python %s=PATH",
                *(record.name, record.name),
            )
        instances = [Instance(place.name, code, self._settings, self._leases) for place in places]

        def on_loop(work: Coroutine[Any, Any, Any]) -> Any:
            # In an empty context, or every line that the model ever logs would carry the id of this load.
            return contextvars.Context().run(activity.run_on, self._loop, work)

        with ExitStack() as stack:
            counts = stack.enter_context(self._ledger.counting(record.name, record.version))
            stack.callback(self._stop, instances)
            activity.advance("warming", 0.1)
            on_loop(_all(instance.spawn for instance in instances))
            if completed := on_loop(instances[0].complete(_as_json(config))):
                config = self._filled(
                    record, completed_config(record.name, record.config.document, completed)
                )
            if not (config.inputs or config.outputs):
                raise ConversionError(
                    "it has no input and no output; list them in config.pbtxt, or in auto_complete_config"
                )
            wire = declared_wire(config)
            check_labels(labels, wire.signature)
            activity.advance("warming", 0.5)
            on_loop(
                _all(
                    partial(instance.initialize, _arguments(code, config, place))
                    for instance, place in zip(instances, places, strict=True)
                )
            )
            model = on_loop(self._model(record, config, wire, instances, counts))
            served = ServedVersion(VersionId(record.name, record.version), model, labels, counts)
            return LoadedVersion(served, record, config, wire, stack.pop_all())

    def _code(self, record: VersionRecord) -> Code:
        assert record.is_mounted and self._settings.model_repository is not None
        folder, file = self._settings.model_repository / record.name, record.files[0]
        if not file.endswith(".py"):
            raise ConversionError(
                f"default_model_filename must end in .py, and names {file}; rename the file"
            )
        if not (folder / file).is_file():
            raise ConversionError(
                f"{record.name}/{file} is gone; put it back, or POST /v2/repository/models/{record.name}/load"
            )
        interpreter = self._settings.python_of(record.name)
        check = partial(_warn_of_changes, folder, record.version, record.file_stamps)
        check()
        return Code(
            record.name,
            record.version,
            folder,
            file,
            record.code_digests,
            interpreter or Path(sys.executable),
            _environment(is_our_interpreter=interpreter is None),
            partial(asyncio.to_thread, check),
        )

    def _filled(self, record: VersionRecord, config: ModelConfig) -> ModelConfig:
        file_name = str(PurePosixPath(record.files[0]).relative_to(str(record.version)))
        return structs.replace(
            config, document=full_config(record.name, file_name, config.document, self._gpus)
        )

    async def _model(
        self,
        record: VersionRecord,
        config: ModelConfig,
        wire: Wire,
        instances: Sequence[Instance],
        counts: Counts,
    ) -> PythonModel:
        batching = None
        if "dynamic_batching" in config.document:
            ragged = {each["name"] for each in config.document["input"] if each["allow_ragged_batch"]}
            batching = DynamicBatching(record.effective_options().queue_delay_ms / 1000, ragged)
        return PythonModel(
            record.name, wire.signature, wire.reshapes, batching, instances, self._settings, counts
        )

    def _stop(self, instances: Sequence[Instance]) -> None:
        asyncio.run_coroutine_threadsafe(_all(instance.stop for instance in instances), self._loop).result()


async def _all(steps: Iterable[Callable[[], Awaitable[None]]]) -> None:
    """Runs the steps side by side. The first to fail cancels the others."""
    tasks = [asyncio.ensure_future(step()) for step in steps]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _as_json(config: ModelConfig) -> str:
    return json.dumps(config.document, separators=(",", ":"), ensure_ascii=False)


def _arguments(code: Code, config: ModelConfig, place: InstanceSpec) -> dict[str, str]:
    return {
        "model_config": _as_json(config),
        "model_instance_kind": place.kind,
        "model_instance_name": place.name,
        "model_instance_device_id": str(place.device_id),
        "model_repository": str(code.folder),
        "model_version": str(code.version),
        "model_name": code.name,
    }


def _environment(*, is_our_interpreter: bool) -> dict[str, str]:
    """Returns the server's environment without its secrets. Another interpreter is not led to our packages."""
    environment = {name: value for name, value in os.environ.items() if name not in _SECRETS}
    if not is_our_interpreter:
        ours = {Path(package.__file__ or "").parents[1].resolve() for package in (service, np)}
        entries = environment.get("PYTHONPATH", "").split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(
            entry for entry in entries if entry and Path(entry).resolve() not in ours
        )
        environment.pop("PYTHONHOME", None)
    return environment


def _warn_of_changes(folder: Path, version: int, stamps: Stamps) -> None:
    """Changed code is refused by the instance. Other files only get a warning, since the model may write them."""
    if changed := changed_files(stamps, file_stamps(folder, version)):
        logger.warning(
            "%s version %d: an instance starts with files that have changed since they were read, %s; unless the "
            "model writes them, POST /v2/repository/models/%s/load",
            *(folder.name, version, changed[:5], folder.name),
        )
