"""A release from the command line under load, and a release beside a server of the first release."""

import json
from collections import Counter
from contextlib import ExitStack

import pytest

from tests import models
from tests.gpu_server import GpuServer
from tests.server import TOKEN, Server, cli, ones, until
from tests.service.stored import CPU, first_release
from tests.service.test_releases import factor, put
from tests.traffic import Traffic


def test_a_staged_version_goes_through_canary_promotion_and_rollback_under_load(data_dir, times):
    with Server(data_dir, *CPU, "--workers", 2) as first, Server(data_dir, *CPU) as second:

        def run(*arguments):
            done = first.command(*arguments)
            assert done.returncode == 0, done.stderr
            return done.stdout + done.stderr

        def wait_for(version):
            """Waits until each server has given 20 more answers of this version."""
            for traffic in (one, other):
                goal = traffic.versions[version] + 20
                until(lambda: traffic.versions[version] >= goal)  # noqa: B023

        first.deploy("m", times(2), max_batch_size=256)
        with ExitStack() as load:
            other = load.enter_context(Traffic(second.address, "m", lambda version: version + 1, callers=1))
            said = run("push", "m", times(3), "--no-serve")
            one = load.enter_context(Traffic(first.address, "m", lambda version: version + 1, callers=2))
            wait_for(1)
            assert "Version 1 of m serves" in said
            assert "Version 2 is staged" in said
            assert "version 2 against version 1: The batch size drops from 256 to 64." in said
            assert one.versions.keys() | other.versions.keys() == {1}

            assert "Version 2 is a canary, with 50% of" in run("promote", "m", 2, "--percent", "50%")
            wait_for(2)
            wait_for(1)
            assert "canary 50%, staged" in run("models", "m")
            assert "Version 2 of m serves. It is not pinned" in run("promote", "m", 2)
            until(lambda: second.admin.get("/models/m").json()["serving"] == 2)
            wait_for(2)
            assert "Version 1 of m serves. It is pinned" in run("rollback", "m")
            wait_for(1)
        for traffic in (one, other):
            assert (traffic.statuses.keys(), traffic.wrong) == ({200}, [])

        gated = second.command("push", "m", times(2), "--like-serving", "--require-serving", "--json")
        status = json.loads(gated.stdout)
        assert (gated.returncode, status["serving"], status["options"]["max_batch_size"]) == (1, 1, 256)
        assert "version 3 does not serve, since the model is pinned to version 1" in gated.stderr
        assert "Deleted version 3 of m.\nVersion 1 of m serves" in run("delete", "m", 3)
        unpinned = cli("unpin", "m", "--json", "--url", first.url, "--admin-token", TOKEN)
        assert (unpinned.returncode, json.loads(unpinned.stdout)["serving"]) == (0, 2)


def test_the_first_release_never_serves_a_staged_version_and_follows_a_promotion(data_dir, tmp_path, times):
    def seen_by(server):
        model = server.admin.get("/models/m").json()
        return model["serving"], [version["version"] for version in model["versions"]]

    home = data_dir / "models/m"
    with Server(data_dir, *CPU, **first_release(tmp_path)) as old:
        old.deploy("m", times(2))
        with Server(data_dir, *CPU) as new:
            assert new.upload("m", times(3), wait=False, serve=False).status_code == 202
            build = new.suspend_build()
            assert (
                old.deploy("m", times(2))["version"] == 3
            )  # Its own version is built, and the staged one is not.
            assert old.admin.delete("/models/m/versions/3").status_code == 204
            assert (seen_by(old), json.loads((home / "2/staged.json").read_text())["state"]) == (
                (1, [1]),
                "queued",
            )
            build.resume()
            until(lambda: new.status("m", 2)["state"] == "ready")
            assert put(new, "m", 1, canary=2, percent=50).status_code == 200

        pushed = old.command("push", "m", times(2))  # This rewrites model.json.
        assert "version 4 does not serve, since the model is pinned to version 1" in pushed.stderr
        with Server(data_dir, *CPU) as new:
            assert Counter(factor(new, "m") for _ in range(20)) == {2: 10, 3: 10}
            assert (seen_by(old), factor(old, "m"), old.http.get("/v2/health/ready").status_code) == (
                (1, [1, 4]),
                2,
                200,
            )
            assert put(old, "m", 2).status_code == 404

            assert put(old, "m", 4).status_code == 200  # Moving the pin ends the canary, and for good.
            until(lambda: not (home / "canary.json").exists())
            assert "Version 1 of m serves. It is pinned" in old.command("rollback", "m", 1).stdout
            assert "serving, pinned" in old.command("models", "m").stdout
            assert new.admin.get("/models/m").json()["canary"] is None

            assert put(new, "m", 1, canary=4, percent=100).json()["canary"]["version"] == 4
            assert old.admin.delete("/models/m/versions/4").status_code == 204
            until(lambda: new.infer("m", x=ones(1, 3)).json()["model_version"] == "1")

            assert put(new, "m", 2, pin=False).json()["pinned"] is None
            until(lambda: factor(old, "m") == 3)
        assert "ERROR" not in old.log


@pytest.mark.simulated
def test_a_canary_keeps_its_room_on_the_gpu(data_dir, shared_data_dir):
    """The budget holds two versions."""
    with GpuServer(data_dir, shared_data_dir, "--gpu-memory", "2.5MiB") as server:
        server.deploy_scale("m", 2)
        server.deploy_scale("m", 3, serve=False)
        server.deploy_scale("m", 2)
        assert server.factor("m/versions/2") == 3  # It is a spare now.
        assert put(server, "m", 1, canary=2, percent=100).json()["canary_error"] is None
        assert server.factor("m/versions/2") == 3
        assert (
            server.upload("other", models.save(data_dir.parent / "other.onnx", models.RELU)).status_code
            == 422
        )
        assert server.factor("m") == 3
