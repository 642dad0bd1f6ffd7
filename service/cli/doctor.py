"""`trtserve doctor`: checks the driver, the GPU and the libraries by running a tiny engine."""

import argparse
import dataclasses
import platform
from typing import Any

from converters.process import Progress
from converters.target import Target, candidates, is_installed, self_test
from engines.cuda.adapters import adapter_name
from engines.cuda.discovery import Gpu, find_gpus
from engines.errors import BackendError, TrtserveError
from engines.sizes import format_size
from engines.tensorrt.library import FLAVOURS, NO_FP32_PRODUCT, TENSORRT_RTX
from service import __version__
from service.cli.arguments import add_json_flag
from service.cli.display import print_json, print_table, progress_bar
from service.cli.installed import describe_onnxruntime_damage, library_versions


def configure(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)
    parser.add_argument("--require-gpu", action="store_true", help="exit 1 if no GPU is found")


def run(arguments: argparse.Namespace) -> int:
    driver_fault = None
    try:
        gpus = find_gpus()
    except BackendError as error:
        gpus, driver_fault = (), str(error)
    with progress_bar() as advance:
        checks = _run_checks(gpus[0] if gpus else None, advance)
    works = {check["backend"] for check in checks if check["ok"]}
    if gpus:
        ok = bool(works - {"onnxruntime"})
    else:
        ok = all(check["ok"] for check in checks) and not driver_fault and not arguments.require_gpu
    report: dict[str, Any] = {
        "ok": ok,
        "versions": {"trtserve": __version__, "python": platform.python_version()} | library_versions(),
        "gpus": list(map(dataclasses.asdict, gpus)),
        "cuda_adapter": adapter_name() if gpus else None,
        "checks": checks,
        "warnings": [damage] if (damage := describe_onnxruntime_damage()) else [],
        "advice": driver_fault or _advice(gpus, works),
    }
    if arguments.json:
        print_json(report)
        return int(not ok)
    rows = [(name, version or "not installed") for name, version in report["versions"].items()]
    rows += [
        (
            f"GPU {gpu.index}",
            f"{gpu.kind}, {format_size(gpu.memory_bytes)}, driver for CUDA {gpu.cuda_version}",
        )
        for gpu in gpus
    ] or [("GPU", "none")]
    rows += [("ok" if check["ok"] else "FAILED", check["detail"]) for check in checks]
    rows += [("WARNING", warning) for warning in report["warnings"]]
    print_table(("", ""), [*rows, ("advice", report["advice"])])
    return int(not ok)


def _run_checks(gpu: Gpu | None, advance: Progress) -> list[dict[str, Any]]:
    if gpu is None:
        plans = [[Target(TENSORRT_RTX, "onnxruntime")]] if is_installed(TENSORRT_RTX) else []
    else:
        plans = [list(candidates(flavour, gpu)) for flavour in FLAVOURS.values() if is_installed(flavour)]
    plans.append([Target(None, "onnxruntime")])
    checks = []
    for index, targets in enumerate(plans):
        for target in targets:
            checks.append(_check(target, advance, index / len(plans)))
            if checks[-1]["ok"]:
                break
    return checks


def _check(target: Target, advance: Progress, done: float) -> dict[str, Any]:
    backend = target.flavour.name if target.flavour else "onnxruntime"
    advance(f"trying {backend}", done)
    try:
        self_test(target)
    except TrtserveError as error:
        return {"backend": backend, "ok": False, "detail": f"{backend}, target {target.hardware}: {error}"}
    if target.gpu:
        detail = f"built a tiny engine (target {target.hardware}), and ran it right through {adapter_name()}"
    elif target.flavour:
        detail = "built a tiny engine, which only a GPU could run"
    else:
        detail = "ran a tiny model on the CPU"
    return {"backend": backend, "ok": True, "detail": f"{backend} {detail}"}


def _advice(gpus: tuple[Gpu, ...], works: set[str]) -> str:
    if not gpus:
        return (
            "No GPU was found, so models run on the CPU. If this host has one, install NVIDIA's driver or, "
            "in Docker, pass `--gpus all`"
        )
    if working := [name for name in FLAVOURS if name in works]:
        if FLAVOURS[working[0]].lacks_fp32_products(gpus[0].capability):
            return NO_FP32_PRODUCT
        return f"The GPU works: `--backend auto` uses {working[0]}"
    if int(gpus[0].cuda_version.split(".")[0]) < 13:
        return (
            "The default wheels need a driver for CUDA 13. Upgrade the driver, or `pip install tensorrt-cu12`"
        )
    missing = [flavour.install for flavour in FLAVOURS.values() if not is_installed(flavour)]
    fix = f"Run `{missing[0]}`" if missing else "Mend the failure above"
    return f"Nothing installed can use this GPU. {fix}, or pass `--backend onnxruntime` to run on the CPU"
