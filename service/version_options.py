"""The options of one version: its build's, and those that only shape how it is served."""

from pydantic import Field

from converters.recipe import Recipe


class VersionOptions(Recipe, frozen=True):
    queue_delay_ms: float = Field(
        0,
        ge=0,
        le=60_000,
        description="How long a request may wait for others to fill its batch. Default 0, which suits most "
        "models: requests already gather while the previous batch runs.",
    )

    @property
    def recipe(self) -> Recipe:
        return Recipe.parse(self.model_dump(include=set(Recipe.model_fields)))
