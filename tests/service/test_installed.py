"""ONNX Runtime installed under another distribution's name, or under two."""

import ast
from importlib import metadata
from pathlib import Path

import onnxruntime
import pytest

from converters.target import Target
from service.cli.installed import describe_onnxruntime_damage, library_versions

ROOT = Path(__file__).parents[2]


def install(folder, name, *, file="onnxruntime/__init__.py", keep_files=True):
    record = folder / f"{name.replace('-', '_')}-1.30.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: 1.30.0\n")
    (record / "RECORD").write_text(f"{file},sha256=x,1\r\n")
    if keep_files:
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).touch()


def test_the_cache_key_has_the_version_that_the_distribution_has():
    (name,) = set(metadata.packages_distributions()["onnxruntime"])
    assert Target(None, "onnxruntime").key_parts()["builder"] == f"onnxruntime {metadata.version(name)}"


def test_no_version_is_looked_up_by_a_distributions_name(monkeypatch):
    expected = {name: metadata.version(name) for name in ("onnx", "cuda-bindings", "tensorrt-rtx")}
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    assert Target(None, "onnxruntime").builder == f"onnxruntime {onnxruntime.__version__}"
    assert library_versions().items() >= (expected | {"onnxruntime": onnxruntime.__version__}).items()


@pytest.mark.parametrize("other", ["onnxruntime-gpu", "onnxruntime-openvino"])
def test_two_distributions_in_one_folder_are_named_with_the_fix(tmp_path, monkeypatch, other):
    install(tmp_path, "onnxruntime")
    install(tmp_path, other)
    monkeypatch.syspath_prepend(tmp_path)
    fix = f"`pip uninstall -y onnxruntime {other} && pip install {other}==1.30.0`"
    assert "over each other" in (damage := describe_onnxruntime_damage()) and fix in damage


def test_files_that_left_with_the_other_distribution_are_named_with_the_fix(tmp_path, monkeypatch):
    install(tmp_path, "onnxruntime-gpu", keep_files=False)
    monkeypatch.syspath_prepend(tmp_path)
    fix = "`pip uninstall -y onnxruntime-gpu && pip install onnxruntime-gpu==1.30.0`"
    assert "are gone" in (damage := describe_onnxruntime_damage()) and fix in damage


def test_an_add_on_and_a_distribution_later_on_the_path_do_no_damage(tmp_path, monkeypatch):
    install(tmp_path, "onnxruntime-gpu")
    install(tmp_path, "onnxruntime-extensions", file="onnxruntime_extensions/__init__.py")
    monkeypatch.syspath_prepend(tmp_path)
    assert describe_onnxruntime_damage() is None


def test_every_session_asks_for_the_cpu_alone():
    texts = [
        path.read_text()
        for name in ("converters", "engines", "service")
        for path in (ROOT / name).rglob("*.py")
    ]
    nodes = [node for text in texts if "InferenceSession" in text for node in ast.walk(ast.parse(text))]
    calls = [
        node
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("InferenceSession")
    ]
    assert calls and all("providers=['CPUExecutionProvider']" in ast.unparse(call) for call in calls)
