"""`perdure mcp`: signing in to the MCP servers of the settings."""

import logging

from cyclopts import App
from pydantic import TypeAdapter

from perdure.cli import screen, trust
from perdure.cli.options import Json
from perdure.errors import InvalidRequest, NotFound, Unavailable, checking
from perdure.types.tenants import TenantName

app = App(name="mcp")


@app.command
async def login(name: str, /, *, tenant: str | None = None, json: Json = False) -> None:
    """Sign in to an MCP server, in the browser.

    Args:
        name: The server's name in the settings.
        tenant: Keep the tokens for this tenant's turns, and not for your own.
    """
    from mcp.client.oauth import OAuthError, PreRegistrationRequiredError

    from perdure.tools.mcp import read_servers
    from perdure.tools.mcp.server import Server

    with checking("--tenant: "):
        TypeAdapter(TenantName | None).validate_python(tenant)
    trust.require(offer=True)
    servers = read_servers(settings := trust.settings())
    if name not in servers:
        raise NotFound(f"There is no MCP server {name!r}. The servers are: {', '.join(servers) or 'none'}.")
    server = Server(name, servers[name], settings, tenant)
    if server.account is None or server.config.oauth.grant == "client_credentials":
        raise InvalidRequest(f"The MCP server {name} has no sign-in: it is a command, or its entry has a credential.")
    logger = logging.getLogger("perdure.tools.mcp")
    logger.setLevel(logging.ERROR)  # it would advise this very command
    try:
        await server.start()  # a refusal says where to sign in, and for what
    finally:
        await server.aclose()
        logger.setLevel(logging.NOTSET)
    try:
        await server.account.sign_in()
    except PreRegistrationRequiredError as error:
        where = f"Register perdure at {error.issuer}, and set `issuer`, `client_id` and `redirect_uri`"
        raise InvalidRequest(f"The server knows only its own clients. {where} in mcp_servers.{name}.oauth.") from None
    except OAuthError as error:
        raise Unavailable(f"The sign-in to {name} failed: {error}.") from None
    scopes = (await server.account.auth.status()).scopes
    screen.report({"server": name, "tenant": tenant, "scopes": [*scopes]}, json, f"Signed in to {name}.")
