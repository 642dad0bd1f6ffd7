"""Which of a node's simulated GPUs each replica uses, on real Ray. test_ray.py runs this as it does ray_cluster."""

import os
import sys
from pathlib import Path

import httpx
import pytest

import trtserve
from tests.deploy.ray_cluster import ADMIN, URL, ask, start_ray, upload
from tests.server import TOKEN


def main(home):
    # The node has four GPUs and gives Ray three, whose numbers in Ray differ from the node's.
    os.environ.update(GPU_SIM_DEVICES="4", CUDA_VISIBLE_DEVICES="1,2,3", TRTSERVE_DEVICES="3")
    start_ray(home, gpus=3)
    from ray import serve

    def used_by(name, options=None, **arguments):
        """Starts one replica, and returns the node's numbers of the GPUs that it serves a model on."""
        flags = {"cpus": 0, "data_dir": f"{home}/{name}", "admin_token": TOKEN}
        app = trtserve.ray_app(flags | arguments)
        if options is not None:  # What a Serve config's `deployments` does.
            deployment = app._bound_deployment
            app = deployment.options(ray_actor_options=options).bind(*deployment.init_args)
        serve.run(app, name=name, route_prefix=f"/{name}")
        with httpx.Client(base_url=f"{URL}/{name}", timeout=300, trust_env=False) as http:
            runs_on = upload(http, home, 2)["runs_on"]
            assert ask(http)[1] == ("1", 2, 2, 2)
            gpus = http.get("/admin/server", headers=ADMIN).json()["gpus"]
        assert (runs_on == "onnxruntime") == (not gpus)
        return [int(gpu["uuid"].removeprefix("GPU-")[0]) for gpu in gpus]

    assert used_by("none", gpus=0) == []
    half, pair = used_by("half", gpus=0.5), used_by("pair", gpus=2)
    assert (len(half), sorted(half + pair)) == (1, [1, 2, 3])
    assert used_by("config", {"num_cpus": 0, "num_gpus": 0.5}, gpus=0) == half
    with pytest.raises(RuntimeError, match="dropped failed"):
        used_by("dropped", {"num_cpus": 0})
    assert (
        "no GPU, though gpus is 1" in serve.status().applications["dropped"].deployments["trtserve"].message
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
