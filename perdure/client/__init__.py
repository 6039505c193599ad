"""The one door to perdure. The command line and the HTTP service are thin calls on it."""

from pydantic import TypeAdapter

from perdure.client.checks import checking
from perdure.client.conversations import Conversations
from perdure.client.files import Files
from perdure.client.service import Service
from perdure.types.tenants import TenantName

_TENANT = TypeAdapter[str](TenantName)


class Client(Conversations, Files, Service):
    """Starts, follows and operates turns. Use it as `async with Client() as client`.

    With `worker=True`, `tools` or `agents`, this process also runs turns, and leaving the block drains it. Otherwise
    they run wherever a `perdure serve` or `perdure worker` with the same settings does. With `terminal=True`, as for
    the command line, its turns keep this process's folder, settings and environment at any worker with its home.
    """

    def tenant(self, name: str) -> "Client":
        """This client, confined to one tenant: another's ids are not found, and two may choose the same id."""
        from perdure.tenancy import Confined

        with checking("tenant: "):
            return Confined(self, _TENANT.validate_python(name))
