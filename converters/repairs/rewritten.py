"""What a rewrite gives back."""

from dataclasses import dataclass, field

from onnx import ModelProto

from engines.plan import StoredTensor
from engines.task_spec import TaskSpec


@dataclass(frozen=True)
class Rewritten:
    model: ModelProto
    repairs: tuple[str, ...] = ()
    """What was done, as `engine.repairs` lists it."""
    notes: tuple[str, ...] = ()
    no_original: str | None = None
    """Why nothing can run the graph as it was. Verification then never says that the model matches it."""
    labels: dict[str, list[str]] = field(default_factory=dict)
    """The names of the classes, for each output that the graph named them for."""
    defaults: dict[str, StoredTensor] = field(default_factory=dict)
    """The value of each optional input, for a request that leaves the input out."""
    equal_to: ModelProto | None = None
    """The graph before an exact rewrite. Verification runs that one, unless a later rewrite changes the model."""
    quantized: ModelProto | None = None
    """The graph before it was turned into floats, which gives other answers."""
    distance: float | None = None
    """How far the answers are from those of `quantized`, once that is measured."""
    task: TaskSpec | None = None

    def then(self, later: "Rewritten") -> "Rewritten":
        """Returns the later rewrite's model, with the records of both."""
        return Rewritten(
            later.model,
            self.repairs + later.repairs,
            self.notes + later.notes,
            self.no_original or later.no_original,
            self.labels | later.labels,
            self.defaults | later.defaults,
            self.equal_to if later.model is self.model else later.equal_to,
            later.quantized or self.quantized,
            task=self.task or later.task,
        )
