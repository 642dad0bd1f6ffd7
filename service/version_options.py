"""The options of one version: its build's, and those that only shape how it is served."""

from typing import Self

from pydantic import Field

from converters.hub import hub_id_of
from converters.options import Flag, Options
from converters.recipe import Recipe
from converters.source import Source


class VersionOptions(Recipe, frozen=True):
    queue_delay_ms: float = Field(
        0,
        ge=0,
        le=60_000,
        description="How long a request may wait for others to fill its batch. Default 0, which suits most "
        "models: requests already gather while the previous batch runs.",
    )
    padding: Flag = Field(
        True,
        description="Let requests of different lengths share a batch, where padding is proved not to change an "
        "answer. If off, nothing is added to a batch, and only equal shapes share one.",
    )
    grow: Flag = Field(
        True,
        description="Answer a valid request that lies outside a guessed range, and build a wider engine for it. "
        "If off, such a request gets 400.",
    )
    max_request_rows: int | None = Field(
        None,
        ge=1,
        le=1 << 24,
        description="The most rows in one request. One with more rows than a batch runs in pieces, if the "
        "model's rows are independent. Default: max_batch_size.",
    )
    hub_id: str | None = Field(
        None,
        pattern=r"^[\w.-]{1,96}/[\w.-]{1,96}$",
        description="OWNER/REPO, which the text and image routes also accept as `model`. Default: the repository "
        "that hf:// names.",
    )

    def added_later(self) -> set[str]:
        return {*super().added_later(), "padding", "grow", "max_request_rows", "hub_id"}

    def for_source(self, source: Source) -> Self:
        """Returns the options with the defaults that follow from a model on this machine."""
        options = self.for_files(has_companions=bool(source.companions))
        hub_id = self.hub_id or (hub_id_of(source.graph) if source.companions else None)
        return options.model_copy(update={"hub_id": hub_id})

    @property
    def recipe(self) -> Recipe:
        return Recipe.parse(self.model_dump(include=set(Recipe.model_fields)))


class ReleaseOptions(Options, frozen=True):
    """How one upload is released. These are no part of its version's options, identity or cache key."""

    serve: Flag = Field(
        True,
        description="Let the version become the default once it is ready. If off, it is staged: built, verified "
        "and callable by its number, until it is promoted.",
    )
    like_serving: Flag = Field(
        False,
        description="Take the options that are not given, and the samples, from the version that serves.",
    )


class UploadFields(ReleaseOptions, VersionOptions, frozen=True):
    """Every option that an upload's form may carry."""
