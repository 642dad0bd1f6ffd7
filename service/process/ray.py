"""The same app as a Ray Serve deployment. Ray holds the port and replaces replicas; they share the disk."""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field, field_validator
from starlette.types import Message, Receive, Scope, Send

from converters.errors import OptionError
from converters.options import Options
from engines.cuda.discovery import find_gpus
from engines.errors import BackendError, TrtserveError
from service.process.assembly import Service, open_host
from service.process.supervisor import WorkerContext
from service.settings import Settings
from service.telemetry.ledger import Ledger
from service.telemetry.logs import configure_logs
from service.tuning import tune_process

logger = logging.getLogger("trtserve")

_LEFT_TO_RAY = ("host", "port", "grpc_port", "grpc_max_calls", "workers", "read_timeout", "shutdown_delay")
_GRACE_S = 40


class _Placement(Options, frozen=True):
    replicas: int = Field(1, ge=1)
    gpus: float = Field(1, ge=0)
    cpus: float = Field(1, ge=0)

    @field_validator("gpus")
    @classmethod
    def _is_a_share_or_whole(cls, gpus: float) -> float:
        if gpus > 1 and gpus % 1:
            raise ValueError("Ray gives a share of one GPU, like 0.5, or a whole number of them, like 2")
        return gpus


def ray_app(arguments: Mapping[str, Any]) -> Any:
    """Builds a Ray Serve application: `serve run trtserve:ray_app replicas=2 gpus=0.5 data_dir=/shared`.

    `gpus` and `cpus` are each replica's share. The other arguments are server flags, with underscores.
    """
    flags = {name: value for name, value in arguments.items() if name not in _Placement.model_fields}
    placement = _Placement.parse({name: arguments[name] for name in arguments.keys() - flags.keys()})
    if idle := [name for name in _LEFT_TO_RAY if name in flags]:
        raise OptionError(f"{idle[0]}: Ray runs the port and the processes, so set this in Ray's own config")
    settings = Settings.from_environment(flags)
    try:
        from ray import serve
    except ImportError as error:
        raise TrtserveError(
            f"Ray Serve is missing ({error}); install trtserve with its `ray` extra"
        ) from None

    deployment = serve.deployment(
        name="trtserve",
        num_replicas=placement.replicas,
        ray_actor_options={"num_gpus": placement.gpus, "num_cpus": placement.cpus},
        # Ray's default of 5 would hold back the very requests that could share a batch.
        max_ongoing_requests=settings.max_queue,
        max_queued_requests=settings.max_queue,  # Past this, Ray's proxy answers 503.
        graceful_shutdown_timeout_s=_GRACE_S,
    )
    return deployment(serve.ingress(_Ingress())(Replica)).bind(flags, placement.gpus)


class Replica:
    """Ray awaits the constructor, and sends no request until it has returned."""

    _service: Service | None = None

    async def __init__(self, flags: Mapping[str, Any], asked_gpus: float) -> None:  # type: ignore[misc]
        import ray

        # Ray is asked what it gave, since a Serve config can replace the options that `ray_app` set.
        runtime = ray.get_runtime_context()
        gpu_ids = sorted(runtime.get_accelerator_ids().get("GPU", ()))
        settings, ledger = confine_to_gpus(gpu_ids, asked_gpus, flags), Ledger()
        configure_logs(settings.log_format)
        _log_gpus(gpu_ids, runtime.get_assigned_resources().get("GPU", 0), settings)
        context = WorkerContext(ledger, [ledger], is_first=True, is_alone=True)
        host = await asyncio.to_thread(open_host, settings, context)
        self._service = service = Service(host, settings, context)
        self.asgi = service.app
        tune_process(has_gpu=host.converter.target.gpu is not None)
        await service.load()
        service.declare_ready()

    async def check_health(self) -> None:
        if self._service is not None:
            self._service.handlers.health.check_live()

    async def __del__(self) -> None:
        service, self._service = self._service, None
        # A call into a dead GPU may never return, and Ray is about to end the process.
        if service is not None and not service.manager.failed.is_set():
            await service.close()


def confine_to_gpus(gpu_ids: Sequence[str], asked_gpus: float, flags: Mapping[str, Any]) -> Settings:
    """Hides all GPUs but these from this process and its children, and returns the settings that use these.

    Ray itself hides none from a replica with no GPU, or under RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids)
    # The node's TRTSERVE_DEVICES numbers the node's GPUs, and its TRTSERVE_WORKERS would divide their memory
    # among workers that do not exist.
    devices = list(range(len(gpu_ids))) or [0]
    settings = Settings.from_environment({"devices": devices, **flags, "workers": 1})
    if settings.backend == "onnxruntime":
        return settings
    if not gpu_ids and asked_gpus:
        raise BackendError(
            f"Ray gave this replica no GPU, though gpus is {asked_gpus:g}. Set num_gpus in the Serve config's "
            "ray_actor_options, which replace that argument, or pass gpus=0 to run on the CPU"
        )
    if not gpu_ids and settings.backend != "auto":
        raise BackendError(f"the back end {settings.backend} needs a GPU; pass gpus=1, or backend=auto")
    if (found := len(find_gpus())) < len(gpu_ids):
        raise BackendError(
            f"CUDA finds {found} of the {len(gpu_ids)} GPUs that Ray gave this replica; repair the node until "
            "nvidia-smi works, or pass gpus=0"
        )
    if found > len(gpu_ids):
        raise BackendError(
            f"Ray gave this replica {len(gpu_ids)} GPUs, but CUDA had already started in its process with "
            f"{found}; keep CUDA out of Ray's worker_process_setup_hook"
        )
    return settings


def _log_gpus(gpu_ids: Sequence[str], share: float, settings: Settings) -> None:
    if not gpu_ids:
        logger.warning("Ray gave this replica no GPU, so it uses none that its node may have")
    elif share < 1 and settings.gpu_memory is None:
        logger.warning(
            "Ray gave this replica %g of the node's GPU %s, but does not divide its memory; set gpu_memory",
            share,
            gpu_ids[0],
        )
    else:
        logger.info("Ray gave this replica the node's GPU %s, numbered from 0 here", ", ".join(gpu_ids))


class _Ingress:
    """Ray wants an ASGI app that it can pickle before any replica exists. This one finds its replica's."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from ray import serve

        async def send_bytes(message: Message) -> None:
            if "body" in message:  # A view of a tensor cannot be pickled for the proxy.
                message = {**message, "body": bytes(message["body"])}
            await send(message)

        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
        else:
            replica: Any = serve.get_replica_context().servable_object
            await replica.asgi(scope, receive, send_bytes)
