"""What the data directory records of a model. These are stored, so fields are only ever added."""

from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from msgspec import Meta, Struct, field, to_builtins

from converters.job import Growth, short_digest
from converters.report import EngineReport, Verification
from converters.source import Framework
from service.store.interface import Interface
from service.version_options import VersionOptions

State: TypeAlias = Literal["queued", "building", "verifying", "ready", "failed"]
Origin: TypeAlias = Literal["upload", "command line", "model repository"]
Kind: TypeAlias = Literal["engine", "python", "ensemble"]

CONFIG_REVISION = 2
"""Of the reader of configs. Revision 1 ignored `parameters`, `instance_group` and the TensorRT accelerator."""


class Contents(Struct, frozen=True):
    """Which of a version's files is what. Known once they have been read."""

    graph: str
    weights: dict[str, str]
    """File names, by the location that the graph gives."""
    digest: str
    is_engine: bool = False
    framework: Framework = "onnx"
    metadata: str = ""
    """A mounted ONNX file's own metadata, kept since the version may outlast its folder."""
    companions: dict[str, str] = {}
    """The names of the Hugging Face files that say how the model is used, by their paths in its folder."""


class TensorConfig(Struct, frozen=True):
    name: str
    data_type: str | None = None
    dims: list[int] = []
    reshape: list[int] | None = None
    format: str = "FORMAT_NONE"
    label_filename: str = ""
    optional: bool = False

    @property
    def model_dims(self) -> list[int] | None:
        """Without the batch. None where the config leaves them to the model."""
        return (self.dims or None) if self.reshape is None else self.reshape


class VersionPolicy(Struct, frozen=True):
    """Which of a folder's versions serve: the `latest` few, the `specific` ones, or all if both are None."""

    latest: int | None = 1
    specific: list[int] | None = None


class StepConfig(Struct, frozen=True):
    """One call of an ensemble. Both maps go from the member's names to the ensemble's."""

    model_name: str
    model_version: int | None = None
    input_map: dict[str, str] = {}
    output_map: dict[str, str] = {}


class InstanceGroup(Struct, frozen=True):
    on_cpu: bool = False
    count: int = 1
    """On the CPU, or on each of the GPUs."""
    gpus: list[int] = []
    """Empty for all that the server uses."""


class ModelConfig(Struct, frozen=True):
    """What a Triton config says of a model, beside its build options."""

    max_batch_size: int | None = None
    """None leaves it to the model whether a batch comes first."""
    inputs: list[TensorConfig] = []
    outputs: list[TensorConfig] = []
    version_policy: VersionPolicy = VersionPolicy()
    kind: Kind = "engine"
    steps: list[StepConfig] = []
    document: dict[str, Any] = {}
    """All that a Python model's config says, as protobuf's JSON has it, since the model's code reads that."""
    parameters: dict[str, str] = {}
    instances: list[InstanceGroup] = []
    """Of an ONNX model or a plan. Empty for one instance on each device."""

    @property
    def is_for_cpu(self) -> bool:
        return bool(self.instances) and all(group.on_cpu for group in self.instances)

    @property
    def optional_inputs(self) -> tuple[str, ...]:
        return tuple(sorted(tensor.name for tensor in self.inputs if tensor.optional))


class VersionKey(NamedTuple):
    """Tells apart a model's versions, and the files and the ranges that one number has had."""

    version: int
    contents: str
    growth: str = ""

    def without_growth(self) -> "VersionKey":
        return VersionKey(self.version, self.contents)


class GrowthRefusal(Struct, frozen=True):
    bounds: Growth
    reason: str


class GrowthRecord(Struct, frozen=True, omit_defaults=True):
    """How requests have widened a version's guessed ranges. These are not the user's options, and stay guesses."""

    bounds: Growth = Growth()
    builds: int = 0
    """How many wider plans were tried."""
    refusals: list[GrowthRefusal] = []


class Inheritance(Struct, frozen=True):
    """What an upload with `like_serving` took from the version that served."""

    version: int
    options: list[str]
    """The names of those that are not at their defaults, and `samples` if that file was taken."""

    def added_to(self, error: str) -> str:
        """Returns an error's message, with the options that the uploader did not give and so may not suspect."""
        if not self.options:
            return error
        return (
            f"{error.removesuffix('.')}. like_serving took {', '.join(self.options)} from version "
            f"{self.version}; give any that does not fit this model, or leave like_serving out"
        )


class VersionRecord(Struct, frozen=True, kw_only=True):
    name: str
    version: int
    state: Literal["queued", "ready", "failed"] = "queued"
    """A build that is cut short stays `queued`, and starts again with the server."""
    origin: Origin
    created: str
    options: dict[str, Any]
    files: list[str]
    """The names that they came under. On disk each is called by its place in this list."""
    contents: Contents | None = None
    config: ModelConfig | None = None
    config_revision: int = 1
    stamp: str = ""
    """A digest of the files and the config, for a version that came with a Triton config."""
    error: str | None = None
    engine: EngineReport | None = None
    verification: Verification | None = None
    growth: GrowthRecord = GrowthRecord()
    keeps_quantization: bool = False
    """Set on a dynamically quantized model that served before `dequantize` existed, so that its answers stay."""
    code_digests: dict[str, str] = {}
    """The SHA-256 of each source file of a Python model, by its path in the model's folder."""
    file_stamps: dict[str, tuple[int, int, int]] = {}
    """The size, mtime and ctime of all its files."""
    interface: Interface | None = None
    """Set once this release has loaded the version."""
    inherited: Inheritance | None = None

    @property
    def key(self) -> VersionKey:
        growth = "" if self.grown is None else short_digest(to_builtins(self.grown, str_keys=True))
        return VersionKey(self.version, self.stamp or self.created, growth)

    @property
    def grown(self) -> Growth | None:
        """The bounds that the version's plan is built to cover, if its ranges have grown."""
        bounds = self.growth.bounds
        return bounds if bounds.dims or bounds.values else None

    def effective_options(self) -> VersionOptions:
        return VersionOptions.parse(self.options | ({"dequantize": False} if self.keeps_quantization else {}))

    @property
    def kind(self) -> Kind:
        return self.config.kind if self.config else "engine"

    @property
    def is_for_cpu(self) -> bool:
        """Whether its config keeps it off the GPU. A prebuilt engine can run nowhere else."""
        is_prebuilt = self.contents is not None and self.contents.is_engine
        return self.config is not None and self.config.is_for_cpu and not is_prebuilt

    @property
    def is_mounted(self) -> bool:
        return self.origin == "model repository"


class Canary(Struct, frozen=True, forbid_unknown_fields=True):
    """A version that answers a share of the requests which name no number."""

    version: Annotated[int, Meta(ge=1, le=10**18 - 1)]
    percent: Annotated[int, Meta(ge=0, le=100)] | Annotated[float, Meta(ge=0, le=100)]


class CanaryRecord(Canary, frozen=True, forbid_unknown_fields=False):
    """Has a file of its own, since a release that knows no canary would drop it from model.json."""

    beside: int
    """The default version that it is tried against. The canary ends when another becomes the default."""


class ModelRecord(Struct, frozen=True):
    """A model's settings. The record outlives the model's deletion, so that numbers are never reused."""

    last_version: int = 0
    pinned: int | None = None
    unloaded: bool = False
    first_since_unload: int | None = None
    """The first version added after the unload, which ends when this or a later one is ready."""
    renumbered: dict[int, int] = {}
    """The version that answers for N, where the last load of `file:N/` had to take another number."""
    command_line: str = field(default="", name="taken_in")
    """A digest of the files and options that a command line last added as a version."""
    fault: str | None = None
    """Why the model's folder in `--model-repository` gives no version."""
    config_override: str | None = None
    """The JSON that a load gave in place of its config.pbtxt."""
    overridden: str | None = None
    """A digest of config.pbtxt at the time of that load."""
