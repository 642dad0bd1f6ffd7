"""What a plan does with text or images: how its inputs are prepared, and what its output means."""

from typing import Literal, TypeAlias

from msgspec import Struct

TaskKind: TypeAlias = Literal["embed", "rerank", "classify"]
Scoring: TypeAlias = Literal["softmax", "sigmoid", "none"]
Side: TypeAlias = Literal["left", "right"]

TOKENIZER_FILE = "tokenizer.json"
"""In the plan's folder."""
PIXELS = "pixel_values"
IS_UNSCALED = "is_unscaled"
"""An image engine's second input: true for each row of PIXELS that holds 0 to 255, which the engine then scales."""


class TextSpec(Struct, frozen=True):
    max_tokens: int
    """The longest input, with its special tokens."""
    truncation_side: Side = "right"
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    has_token_types: bool = True
    """If false, every token has the type 0."""


class ImageSpec(Struct, frozen=True):
    resize: tuple[int, int] | int
    """The height and the width, or the length of the shorter side."""
    crop: tuple[int, int]
    """The height and the width of the centre that the model sees."""
    resample: int
    """Pillow's number for the filter."""
    scale: tuple[float, float, float]
    offset: tuple[float, float, float]
    """The model sees `pixel * scale + offset`, for red, green and blue."""
    whitens_transparent_colour: bool = False
    """Whether the one colour that a PNG may name as transparent becomes white. An alpha channel is always dropped."""


class TaskSpec(Struct, frozen=True):
    """Either `text` or `image` is set."""

    kind: TaskKind
    text: TextSpec | None = None
    image: ImageSpec | None = None
    scoring: Scoring = "none"
    """What turns logits into scores."""
    pooling: str | None = None
    is_normalized: bool = False

    @property
    def output(self) -> str:
        """The tensor that holds the answer."""
        return "embedding" if self.kind == "embed" else "logits"

    @property
    def takes(self) -> Literal["text", "image"]:
        return "text" if self.text else "image"
