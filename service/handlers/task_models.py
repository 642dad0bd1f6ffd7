"""Finds the model that a text or image request means, from its `model` or from what is served."""

from dataclasses import dataclass

from converters.report import TaskReport
from engines.task_spec import TaskKind
from service.errors import NotFoundError, RequestError
from service.lifecycle.manager import ModelManager
from service.lifecycle.policy import default_version
from service.store.layout import is_name, parse_version

_MAX_LISTED = 20


@dataclass(frozen=True)
class TaskModel:
    """A model whose default version has a task."""

    name: str
    hub_id: str | None
    created: str
    task: TaskReport


class TaskModels:
    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager

    def all(self) -> list[TaskModel]:
        records = filter(None, (default_version(status.stored) for status in self._manager.statuses()))
        return [
            TaskModel(record.name, record.options.get("hub_id"), record.created, record.engine.task)
            for record in records
            if record.engine and record.engine.task
        ]

    async def resolve(self, given: str | None, kind: TaskKind, takes: str) -> tuple[str, int | None]:
        """Returns the name and the number for NAME, OWNER/REPO, either with `:VERSION`, or nothing."""
        if not (given := (given or "").strip()):
            return self._only_one(kind, takes), None
        name, has_number, number = given.removeprefix("hf://").partition(":")
        if not (is_name(name) and self._manager.status(name).stored.versions):
            if found := self.by_other_name(name):
                name = found.name
            elif not (is_name(name) and (await self._manager.refresh(name)).stored.versions):
                names = [each.name for each in self.all() if each.task.kind == kind][:_MAX_LISTED]
                fix = f"set `model` to one of {names}" if names else f"no model that can {kind} is served"
                raise NotFoundError(f"the model {name[:140]!r} is not found; {fix}")
        return name, parse_version(name, number) if has_number else None

    def by_other_name(self, given: str) -> TaskModel | None:
        """Finds a model by its name or its hub id, in any letter case. One that has no hub id takes any owner."""
        models, wanted = self.all(), given.lower()
        repository = wanted.rpartition("/")[2]
        found = (
            [each for each in models if given == each.name]
            or [each for each in models if wanted in (each.name.lower(), each.hub_id and each.hub_id.lower())]
            or [each for each in models if not each.hub_id and each.name.lower() == repository]
        )
        if len(found) > 1:
            names = [each.name for each in found[:_MAX_LISTED]]
            raise RequestError(f"several models are {given!r}; set `model` to one of {names}")
        return found[0] if found else None

    def _only_one(self, kind: TaskKind, takes: str) -> str:
        serving = [each for each in self.all() if each.task.kind == kind]
        names = [each.name for each in serving if each.task.takes == takes or len(serving) == 1]
        if len(names) > 1:
            raise RequestError(f"several models can {kind} this; set `model` to one of {names[:_MAX_LISTED]}")
        if not names:
            raise NotFoundError(f"no model is served that can {kind} this {takes}; GET /v1/models lists them")
        return names[0]
