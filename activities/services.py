"""What a worker brings to every activity: its credentials, its code and its connections."""

import secrets
from dataclasses import dataclass, field

from perdure.provider import Models
from perdure.settings import Settings
from perdure.store import Store
from perdure.store.admission import Planner, Route
from perdure.tools import Toolbox


@dataclass(frozen=True)
class Services:
    settings: Settings
    store: Store
    toolbox: Toolbox
    models: Models
    planner: Planner
    route: Route
    searchable: bool
    worker_id: str = field(default_factory=lambda: secrets.token_hex(8))
