"""The handlers of one process, as a front end is given them."""

from dataclasses import dataclass

from service.handlers.artifacts import Artifacts
from service.handlers.control import Control
from service.handlers.engines import Engines
from service.handlers.health import Health
from service.handlers.infer import Inference
from service.handlers.metadata import Metadata
from service.handlers.releases import Releases
from service.handlers.statistics import Statistics
from service.handlers.tasks import Tasks


@dataclass(frozen=True)
class Handlers:
    inference: Inference
    health: Health
    metadata: Metadata
    statistics: Statistics
    control: Control
    releases: Releases
    artifacts: Artifacts
    engines: Engines
    tasks: Tasks
