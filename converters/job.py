"""What a build process is asked to do."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from converters.recipe import Recipe
from converters.source import Source
from converters.target import Target

CONVERTER_VERSION = 1
"""Raised whenever the same inputs would give another plan, so that older entries are not reused."""


def short_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Job:
    source: Source
    recipe: Recipe
    target: Target
    timing_cache: Path
    needs_samples: bool = False
    """Set where generated inputs give no signature that the samples fit."""

    @property
    def samples_shape_it(self) -> bool:
        """Otherwise they only verify it, and other samples find the same plan."""
        return self.source.samples is not None and (self.needs_samples or self.recipe.precision != "fp32")

    @property
    def key_parts(self) -> dict[str, str]:
        identity = {"model": self.source.digest, "converter": str(CONVERTER_VERSION)}
        if self.samples_shape_it:
            identity["samples"] = str(self.source.samples_digest)
        return identity | self.recipe.key_parts() | self.target.key_parts()

    @property
    def key(self) -> str:
        return short_digest(self.key_parts)

    @property
    def check_name(self) -> str:
        """A plan is verified once for each kind of hardware that runs it, and each set of samples."""
        return short_digest([self.target.gpu.kind if self.target.gpu else "cpu", self.source.samples_digest])
