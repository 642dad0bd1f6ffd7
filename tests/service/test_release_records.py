"""What a release writes to the data directory, with no server."""

import errno

import pytest

from converters.errors import OptionError
from service.handlers.uploads import add_upload
from service.process.command_line import add_local_model
from service.store import repository as store
from service.store.records import Canary
from service.version_options import VersionOptions

FOLDER = ("model.onnx", "config.json")


@pytest.fixture
def repository(data_dir):
    return store.Repository(data_dir)


def add(repository, files=("model.onnx",), built=None, **fields):
    with repository.staging() as folder:
        record = add_upload(repository, "m", folder, files, fields)
    return repository.amend_version(record, state="ready", **(built or {}))


@pytest.mark.parametrize(("number", "canary"), [(2, None), (1, Canary(2, 100))])
def test_a_choice_that_the_disk_refuses_leaves_a_version_staged(repository, monkeypatch, number, canary):
    def write_all_but_the_pin(path, record, write=store.write_record):
        if path.name == "model.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, record)

    add(repository)
    add(repository, serve=False)
    monkeypatch.setattr(store, "write_record", write_all_but_the_pin)
    with pytest.raises(OSError, match="No space"):
        repository.choose("m", number, canary)
    stored = repository.read("m")
    assert (stored.chosen.version, stored.staged, stored.canary) == (1, {2}, None)


def test_like_serving_keeps_the_arithmetic_of_a_version_from_the_first_release(repository):
    add(repository, built={"keeps_quantization": True})
    like = add(repository, like_serving=True)
    assert (like.effective_options().dequantize, like.inherited.options) == (False, ["dequantize"])


@pytest.mark.parametrize(("given", "taken"), [({}, []), ({"precision": "fp32"}, ["precision"])])
def test_like_serving_names_what_differs_from_the_defaults_of_the_new_files(repository, given, taken):
    first = add(repository, FOLDER, **given)
    like = add(repository, FOLDER, like_serving=True)
    assert (like.options, like.inherited.options) == (first.options, taken)


def test_a_refusal_of_an_inherited_option_names_like_serving(repository):
    add(repository, FOLDER, pooling="cls")
    with pytest.raises(
        OptionError, match=r"^pooling: .* like_serving took precision, pooling from version 1"
    ):
        add(repository, like_serving=True)


def test_a_file_on_the_command_line_that_a_pin_holds_back_is_logged(repository, relu, caplog):
    add(repository)
    repository.choose("m", 1)
    for _start in range(2):
        assert add_local_model(repository, "m", [relu], VersionOptions.parse({}), None, 600).version == 2
    assert caplog.text.count("is version 2, and does not serve, since the model is pinned to version 1") == 2
