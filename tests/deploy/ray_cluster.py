"""Two replicas on real Ray. test_ray.py runs this in a network namespace that has only loopback."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil

from tests import models
from tests.deploy.programs import run
from tests.gpu_sim import control
from tests.server import TOKEN, body, ones, until

ILLEGAL_ADDRESS = 700
LOOPBACK = ("127.0.0.1", "::1")
URL = "http://127.0.0.1:8000"
ADMIN = {"authorization": f"Bearer {TOKEN}"}


def start_ray(home, gpus):
    """Keeps Ray from aiming anything off the host. docs/deployment.md gives the reason for each line."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through test_ray.py"
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_SERVE_DEFAULT_HTTP_HOST="127.0.0.1",
    )
    import ray

    context = ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=2,
        num_gpus=gpus,
        resources={"TPU": 0},
        object_store_memory=100 << 20,
        _temp_dir=str(home),
    )
    return context.address_info["gcs_address"]


def replicas():
    found = psutil.Process().children(recursive=True)
    return {p.pid for p in found if p.is_running() and p.name().startswith("ray::ServeRepli")}


def upload(http, home, factor, **options):
    model = models.save(home / "m.onnx", models.scale(factor)).read_bytes()
    files = {"model": ("m.onnx", model)}
    reply = http.post(
        "/admin/models/m?wait=true", files=files, data={"max_batch_size": 8192, **options}, headers=ADMIN
    )
    assert reply.status_code == 201, reply.text
    return reply.json()


def ask(http):
    """Who answered, and what. A replica replaces an id that it cannot use with one that has its own prefix."""
    reply = http.post("/v2/models/m/infer", json=body(x=ones(1, 3)), headers={"x-request-id": "?"})
    who = next(
        (each.partition("-")[0] for each in reply.headers.get_list("x-request-id") if each != "?"), None
    )
    if reply.status_code != 200:
        return who, None
    answer = reply.json()
    return who, (answer["model_version"], *answer["outputs"][0]["data"])


def until_both_answer(http, version, factor, factors):
    """Meanwhile, each answer must be right for the version that it names."""
    right = set()

    def both_did():
        with ThreadPoolExecutor(8) as pool:
            for who, answer in pool.map(ask, [http] * 8):
                assert answer is None or answer[1:] == (factors[answer[0]],) * 3
                if answer == (version, factor, factor, factor):
                    right.add(who)
        return len(right) == 2

    until(both_did)
    return right


def check_large_binary_answer(http, factor):
    x = np.arange(8192 * 3, dtype=np.float32).reshape(-1, 3)
    reply = http.post("/v2/models/m/infer", json=body(x=x) | {"parameters": {"binary_data_output": True}})
    assert reply.content[int(reply.headers["inference-header-content-length"]) :] == (x * factor).tobytes()


def check_prefix(http, prefix):
    """The admin token is checked, and links lead back to the app."""
    base = prefix.rstrip("/")
    assert http.delete("/admin/models/m").status_code == 401
    assert http.post("/v2/repository/models/m/unload").status_code == 401
    load = http.post("/v2/repository/models/m/load", headers=ADMIN)
    assert load.headers["location"] == f"{base}/v2/models/m/versions/1"
    assert f"'{base}/openapi.json'" in http.get("/docs").text
    console = http.get(f"{URL}{base}", follow_redirects=True)
    assert console.url.path == f"{base}/" and "console/main.js" in console.text


def main(home, prefix):
    is_simulated = bool(os.environ.get("GPU_SIM"))
    address = start_ray(home, gpus=int(is_simulated))
    arguments = ["replicas=2", f"gpus={0.5 * is_simulated}", f"data_dir={home}/data", f"admin_token={TOKEN}"]
    serve = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
    hook = '--runtime-env-json={"worker_process_setup_hook": "tests.deploy.ray_hook.bind_on_loopback"}'
    flags = ["--address", address, hook, "--route-prefix", prefix, "--non-blocking"]
    run(*serve, "run", *flags, "trtserve:ray_app", *arguments)
    factors = {"1": 2, "2": 3, "3": 3}
    with httpx.Client(base_url=URL + prefix, timeout=120, trust_env=False) as http:
        assert http.get("/v2/health/ready").status_code == 200
        assert http.get("/admin/models").status_code == 401
        assert (upload(http, home, 2)["runs_on"] != "onnxruntime") == is_simulated
        first = until_both_answer(http, "1", 2, factors)
        check_large_binary_answer(http, 2)
        check_prefix(http, prefix)
        upload(http, home, 3)
        assert until_both_answer(http, "2", 3, factors) == first
        assert http.put("/admin/models/m/serving", json={"version": 1}, headers=ADMIN).status_code == 200
        assert until_both_answer(http, "1", 2, factors) == first
        assert upload(http, home, 3, serve=False)["serving"] == 1
        canary = {"version": 1, "canary": {"version": 3, "percent": 50}}
        assert http.put("/admin/models/m/serving", json=canary, headers=ADMIN).status_code == 200
        assert until_both_answer(http, "3", 3, factors) == first

        listening = [each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
        wide = [each for each in listening if each.laddr.ip.removeprefix("::ffff:") not in LOOPBACK]
        assert listening and not wide, [(each.laddr, psutil.Process(each.pid).cmdline()[:2]) for each in wide]

        struck, _ = replicas()
        if is_simulated:
            control.Process(os.environ["GPU_SIM_DIR"], struck).fail(
                "cuEventSynchronize", code=ILLEGAL_ADDRESS
            )
            until(lambda: ask(http)[1] is None)
        else:
            psutil.Process(struck).kill()
        until(lambda: struck not in replicas())
        assert len(until_both_answer(http, "1", 2, factors) & first) == 1


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
