"""Models as hub caches, Kubernetes and KServe lay them out."""

import os
import shutil
import subprocess
from itertools import pairwise

import numpy as np
import pytest

import trtserve
from converters.errors import OptionError
from converters.files.read import read_local
from converters.hub import parse_address
from converters.links import would_be_inside
from tests import models
from tests.server import Server, cli, ones

REPOSITORY = "hub/models--o--r"
SNAPSHOT = f"{REPOSITORY}/snapshots/c0/onnx"
GRAPH, WEIGHTS = f"{SNAPSHOT}/m.onnx", f"{SNAPSHOT}/w.bin"
SHARED_GRAPH = [GRAPH, f"{REPOSITORY}/blobs/g", "hub/blobs/aa/aag"]
SHARED_WEIGHTS = [WEIGHTS, f"{REPOSITORY}/blobs/w", "hub/blobs/bb/bbw"]


def place(root, file, chain):
    """Moves a file to the end of a chain of relative links."""
    paths = [root / name for name in chain]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    file.rename(paths[-1])
    for link, target in pairwise(paths):
        link.symlink_to(os.path.relpath(target, link.parent))
    return paths[0]


def lay_out(root, graph, weights):
    expected = models.save_with_weight_file(root / "m.onnx")
    place(root, root / "w.bin", weights)
    return place(root, root / "m.onnx", graph), expected


@pytest.mark.parametrize(
    ("graph", "weights"),
    [
        (SHARED_GRAPH[:2], SHARED_WEIGHTS[:2]),
        (SHARED_GRAPH, SHARED_WEIGHTS),
        (SHARED_GRAPH[:2], SHARED_WEIGHTS),
        (SHARED_GRAPH, SHARED_WEIGHTS[:2]),
        (["mine/m.onnx", *SHARED_GRAPH], ["mine/w.bin", *SHARED_WEIGHTS]),
        (["mine/m.onnx", "store/blobs/aa/g"], ["mine/w.bin", "store/blobs/bb/w"]),
    ],
)
def test_weights_are_found_through_a_hubs_links(tmp_path, graph, weights):
    path, _ = lay_out(tmp_path, graph, weights)
    assert read_local(path).weights["w.bin"].samefile(tmp_path / weights[-1])


@pytest.mark.parametrize(
    ("graph", "weights"),
    [
        (SHARED_GRAPH, [WEIGHTS, "hub/token"]),
        (SHARED_GRAPH, [*SHARED_WEIGHTS, "private/key"]),
        ([GRAPH], SHARED_WEIGHTS),
    ],
)
def test_a_link_cannot_lead_to_any_other_file(tmp_path, graph, weights):
    with pytest.raises(trtserve.ConversionError, match="links outside"):
        read_local(lay_out(tmp_path, graph, weights)[0])


@pytest.mark.parametrize(("link", "location"), [("hub/blobs", "w.bin"), (f"{SNAPSHOT}/sub", "sub/key")])
def test_a_linked_folder_is_no_way_out(tmp_path, link, location):
    path, _ = lay_out(tmp_path, SHARED_GRAPH[:2], [WEIGHTS, "private/key"])
    (tmp_path / link).symlink_to(tmp_path / "private")
    models.point_weights_at(path, location)
    with pytest.raises(trtserve.ConversionError, match="links outside"):
        read_local(path)


def test_a_link_to_nowhere_is_named(tmp_path):
    (tmp_path / "models").symlink_to("gone")
    with pytest.raises(trtserve.ConversionError, match="is a link to 'gone', which is missing"):
        read_local(tmp_path / "models/m.onnx")


@pytest.fixture
def sidecar(tmp_path):
    """Returns a folder, and the same path as a process with a mount of its own there sees it."""
    (folder := tmp_path / "models").mkdir()
    script = 'mount -t tmpfs none "$0" && echo mounted && exec cat'
    if not shutil.which("unshare"):
        pytest.skip("needs unshare")
    with subprocess.Popen(
        ["unshare", "-Urm", "sh", "-c", script, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        if not process.stdout.readline():
            pytest.skip("needs a mount namespace")
        yield folder, f"/proc/{process.pid}/root{folder}"


def test_kserves_link_into_a_sidecar_with_a_kubernetes_volume_in_it(tmp_path, sidecar):
    own, theirs = sidecar
    (mount := tmp_path / "mnt").symlink_to(theirs)
    for root, seed in ((own, 1), (mount, 0)):  # This container has another model at the same path.
        (root / "..2030_01_01/m/1").mkdir(parents=True)
        (root / "..data").symlink_to("..2030_01_01")
        (root / "m").symlink_to("..data/m")
        expected = models.save_with_weight_file(tmp_path / "model.onnx", seed=seed)
        for name in ("model.onnx", "w.bin"):
            shutil.move(tmp_path / name, root / "m/1" / name)
    graph, x = mount / "m/1/model.onnx", ones(2, 3)
    flags = ("--model-repository", mount, "--backend", "onnxruntime")
    with Server(own / "data", f"named={graph}", *flags) as server:
        pushed = cli("push", "pushed", graph, "--url", server.url, "--admin-token", "test-token")
        assert pushed.returncode == 0, pushed.stderr
        for name in ("m", "named", "pushed"):
            np.testing.assert_allclose(server.answer(name, x=x), expected(x), atol=1e-5)
    with trtserve.load(trtserve.convert(graph, data_dir=own / "data", backend="onnxruntime")) as model:
        np.testing.assert_allclose(model.run({"x": x})["y"], expected(x), atol=1e-5)


@pytest.mark.parametrize(
    ("address", "revision", "path"),
    [
        ("o/r/onnx/m.onnx", None, "onnx/m.onnx"),
        ("o/r/a@b/m.onnx", None, "a@b/m.onnx"),
        ("o/r@v1/onnx/m.onnx", "v1", "onnx/m.onnx"),
        ("o/r@refs/pr/3/onnx/m.onnx", "refs/pr/3", "onnx/m.onnx"),
        ("o/r@refs/convert/onnx/m.onnx", "refs/convert/onnx", "m.onnx"),
        ("o/r@refs%2Fpr%2F3/m.onnx", "refs/pr/3", "m.onnx"),
        ("o/r@team%2Ffix/m.onnx", "team/fix", "m.onnx"),
    ],
)
def test_a_hub_address(address, revision, path):
    assert tuple(map(str, parse_address(address))) == ("o/r", str(revision), path)


@pytest.mark.parametrize("address", ["o", "o/r/../m.onnx", "o//m.onnx"])
def test_a_hub_address_that_names_nothing(address):
    with pytest.raises(OptionError, match="cannot read"):
        parse_address(address)


@pytest.mark.parametrize(
    ("folder", "is_inside"), [("home", True), ("link/new/data", True), ("home2/data", False)]
)
def test_a_folder_that_is_yet_to_be_made(tmp_path, folder, is_inside):
    (tmp_path / "home/sub").mkdir(parents=True)
    (tmp_path / "link").symlink_to("home/sub")
    assert would_be_inside(tmp_path / folder, tmp_path / "home") == is_inside
