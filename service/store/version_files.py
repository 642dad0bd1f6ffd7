"""Finds the files of a stored version: its graph and weights, samples, labels and build log."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from converters.source import Source, content_digest, relative_path
from service.errors import ConflictError
from service.store.labels import Labels
from service.store.layout import LABELS_FILE, LOG_FILE, SAMPLES_FILE, Layout, file_path
from service.store.records import VersionRecord

_NOWHERE = ".changed-since-it-was-read"


class VersionFiles:
    """Gives the paths and the contents of versions' files. Its methods block, so none runs on the event loop."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def directory(self, record: VersionRecord) -> Path:
        return self._layout.version_directory(record.name, record.version)

    def paths(self, record: VersionRecord) -> dict[str, Path]:
        """Returns the model's files, by the names that they came under."""
        if record.is_mounted and (mount := self._layout.mount):
            return {name: mount / record.name / name for name in record.files}
        directory = self.directory(record)
        return {name: file_path(directory, index) for index, name in enumerate(record.files)}

    def source(self, record: VersionRecord) -> Source:
        """Returns what the converter needs, for a version whose files have been read."""
        optional = record.config.optional_inputs if record.config else ()
        return replace(self._source(record), optional_inputs=optional)

    def _source(self, record: VersionRecord) -> Source:
        contents, paths = record.contents, self.paths(record)
        assert contents is not None
        graph = paths[contents.graph]
        if not record.is_mounted:
            weights = {location: paths[name] for location, name in contents.weights.items()}
            return Source(
                relative_path(contents.graph).name if contents.companions else contents.graph,
                graph,
                weights,
                contents.digest,
                contents.is_engine,
                framework=contents.framework,
                companions={place: paths[name] for place, name in contents.companions.items()},
            ).with_samples(self.samples(record))
        graph = graph.absolute()
        weights = {location: graph.parent / name for location, name in contents.weights.items()}
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
            if content_digest(graph, weights) == contents.digest:
                return Source(graph.name, graph, weights, contents.digest, contents.is_engine)
        # The digest still finds a cached plan. With no files, no other bytes can be built under that digest.
        return Source(
            graph.name, self._layout.mounted_root / _NOWHERE, {}, contents.digest, contents.is_engine
        )

    def has_changed(self, record: VersionRecord) -> bool:
        """Whether a mounted folder no longer holds the bytes that the version was read from."""
        return record.is_mounted and self.source(record).graph.name == _NOWHERE

    def samples(self, record: VersionRecord) -> Path | None:
        path = self.directory(record) / SAMPLES_FILE
        return path if path.exists() else None

    def labels(self, record: VersionRecord) -> Labels:
        path = self.directory(record) / LABELS_FILE
        try:
            return msgspec.json.decode(path.read_bytes(), type=Labels) if path.exists() else {}
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ConflictError(
                f"{path} is damaged ({error}); delete it, and give the labels again"
            ) from None

    def log_path(self, record: VersionRecord) -> Path:
        return self.directory(record) / LOG_FILE
