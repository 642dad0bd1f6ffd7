"""The first step of a build: a model of any kind becomes one graph in the build's folder."""

from pathlib import Path

from converters.files.stage import Staged, stage
from converters.probe.samples import read_samples
from converters.recipe import Recipe
from converters.source import Source


def stage_model(source: Source, recipe: Recipe, directory: Path) -> Staged:
    samples = read_samples(source.samples) if source.samples else None
    if not source.companions:
        return Staged(stage(source, directory), samples)
    from converters.tasks.stage import stage_with_task  # Only such a build needs tokenizers and Pillow.

    return stage_with_task(source, recipe, samples, directory)
