"""The libraries that are installed, whichever distributions provide them."""

import importlib
from importlib import metadata
from pathlib import Path

from engines.errors import BackendError
from engines.tensorrt.library import FLAVOURS, Flavour

_VERSION_ATTRIBUTES = {
    "pycuda": ("pycuda", "VERSION_TEXT"),
    "cuda-bindings": ("cuda.bindings", "__version__"),
    "onnx": ("onnx", "__version__"),
    "onnxruntime": ("onnxruntime", "__version__"),
    "tokenizers": ("tokenizers", "__version__"),
    "pillow": ("PIL", "__version__"),
}
_ONNXRUNTIME_FILE = "onnxruntime/__init__.py"


def library_versions() -> dict[str, str | None]:
    """Returns the version of each library that trtserve would import, or None if it cannot be imported."""
    versions = {name: _flavour_version(flavour) for name, flavour in FLAVOURS.items()}
    return versions | {name: _module_version(*where) for name, where in _VERSION_ATTRIBUTES.items()}


def describe_onnxruntime_damage() -> str | None:
    """Returns the fault and its fix if one distribution of ONNX Runtime has overwritten or removed another's files.

    onnxruntime, onnxruntime-gpu and their kin all install the folder `onnxruntime`, and pip does not notice.
    """
    owners = [each for each in metadata.distributions() if _installs_onnxruntime(each)]
    if not owners:
        return None
    file = Path(str(owners[0].locate_file(_ONNXRUNTIME_FILE)))
    # Those later on the path are only shadowed.
    versions = {each.name: each.version for each in owners if each.locate_file(_ONNXRUNTIME_FILE) == file}
    wanted = min(versions, key=lambda name: (name == "onnxruntime", name))
    if len(versions) > 1:
        fault = f"{' and '.join(sorted(versions))} are installed over each other, so {wanted} may not work"
    elif not file.exists():
        fault = (
            f"the files of {wanted} are gone, as happens when another build of ONNX Runtime is uninstalled"
        )
    else:
        return None
    return (
        f"{fault}. Run `pip uninstall -y {' '.join(sorted(versions))} && pip install {wanted}=={versions[wanted]}`; "
        f"trtserve needs only {wanted}"
    )


def _installs_onnxruntime(distribution: metadata.Distribution) -> bool:
    # Since Python 3.12, `distribution.files` leaves out those that are gone.
    return f"\n{_ONNXRUNTIME_FILE}," in f"\n{distribution.read_text('RECORD')}"


def _flavour_version(flavour: Flavour) -> str | None:
    try:
        return flavour.version()
    except BackendError:
        return None


def _module_version(module: str, attribute: str) -> str | None:
    try:
        return str(getattr(importlib.import_module(module), attribute))
    except (ImportError, AttributeError):  # A folder left by an uninstall imports, and is empty.
        return None
