"""The Ray Serve application."""

import json
import os
import subprocess
import sys
import tempfile

import pytest

import trtserve
from tests import gpu_sim
from tests.deploy.programs import ROOT, need, run

# In its own process namespace too, so that every process of Ray's ends with the test.
ISOLATED = ["unshare", "-rn", "--pid", "--kill-child", "--mount-proc"]


def test_importing_trtserve_imports_neither_ray_nor_the_server():
    code = "import sys, trtserve; print(*{'ray', 'service.http.app'} & {*sys.modules}, end='')"
    assert run(sys.executable, "-c", code, cwd=ROOT) == ""
    assert not hasattr(trtserve, "no_such_name")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"replicas": "0"}, "replicas: input should be greater"),
        ({"gpus": "1.5"}, "gpus: Ray gives a share of one GPU"),
        ({"port": "9000"}, "port: Ray runs the port"),
        ({"max_queu": "9"}, "did you mean 'max_queue'"),
    ],
)
def test_a_bad_argument_is_refused_before_any_replica_starts(arguments, words):
    with pytest.raises(trtserve.OptionError, match=words):
        trtserve.ray_app(arguments)


def test_without_ray_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(trtserve.TrtserveError, match="`ray` extra"):
        trtserve.ray_app({})


CONFINE = """
import json, sys
from engines.cuda.discovery import find_gpus
from service.process.ray import confine_to_gpus

if sys.argv[2:]:
    find_gpus()
settings = confine_to_gpus(*json.loads(sys.argv[1]))
print(json.dumps([[int(gpu.uuid[0]) for gpu in find_gpus()], settings.devices]))
"""
NODE = {"GPU_SIM_DEVICES": "4", "TRTSERVE_DEVICES": "2,3"}


def confine(gpu_ids, asked_gpus, flags, *more, ok=True):
    arguments = json.dumps([gpu_ids, asked_gpus, flags])
    return run(sys.executable, "-c", CONFINE, arguments, *more, ok=ok, env=os.environ | NODE, cwd=ROOT)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("gpu_ids", "asked_gpus", "visible", "devices"),
    [([], 0, [], [0]), (["2"], 0.5, [2], [0]), (["1", "3"], 2, [1, 3], [0, 1])],
)
def test_a_replica_sees_and_uses_just_the_gpus_that_ray_gave_it(gpu_ids, asked_gpus, visible, devices):
    assert json.loads(confine(gpu_ids, asked_gpus, {})) == [visible, devices]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([], 1, {}), "no GPU, though gpus is 1. Set num_gpus"),
        (([], 0, {"backend": "tensorrt-rtx"}), "needs a GPU; pass gpus=1"),
        ((["3", "4"], 2, {}), "CUDA finds 1 of the 2 GPUs"),
        (([], 0, {}, "CUDA starts first"), "CUDA had already started"),
    ],
)
def test_a_replica_refuses_to_start_on_other_devices_than_were_asked_for(arguments, words):
    assert words in confine(*arguments, ok=False)


def run_with_ray(module, *arguments, env):
    if not (python := os.environ.get("RAY_PYTHON")):
        pytest.skip("needs RAY_PYTHON, an interpreter that has Ray Serve; see docs/deployment.md")
    need("unshare", "ip")
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("Ray runs only in a network namespace of its own, and this host allows none")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))
    env["ORT_DISABLE_TELEMETRY"] = "1"
    env.pop("CUDA_VISIBLE_DEVICES", None)
    with tempfile.TemporaryDirectory() as home:  # Short, since it holds Ray's sockets.
        script = 'ip link set lo up && "$0" -m "$@"; exit $?'
        run(*ISOLATED, "sh", "-c", script, python, module, home, *arguments, env=env, cwd=ROOT)


@pytest.mark.deploy
@pytest.mark.parametrize(("device", "prefix"), [("cpu", "/"), ("cpu", "/ml"), ("simulated-gpu", "/")])
def test_two_replicas_follow_one_data_directory_and_a_broken_one_is_replaced(device, prefix, tmp_path):
    env = dict(os.environ) if device == "cpu" else gpu_sim.environment(tmp_path)
    run_with_ray("tests.deploy.ray_cluster", prefix, env=env)


@pytest.mark.deploy
@pytest.mark.parametrize("ray_sets_nothing", ["0", "1"])
def test_each_replica_keeps_to_the_gpus_that_ray_gave_it(ray_sets_nothing, tmp_path):
    env = gpu_sim.environment(tmp_path) | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": ray_sets_nothing}
    run_with_ray("tests.deploy.ray_gpus", env=env)
