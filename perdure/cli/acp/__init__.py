"""`perdure acp`: the Agent Client Protocol, by which an editor talks to an agent. A session is a conversation.

This process runs no turn. The home's background worker does, so an editor may end it in any way and at any time.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, chdir, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

from acp import PROTOCOL_VERSION, Agent, RequestError, run_agent, schema
from acp import Client as Editor
from pydantic import JsonValue

import perdure
from perdure.attachments import Attachment
from perdure.cli import hosting, options
from perdure.cli.acp.session import Session
from perdure.errors import InvalidRequest, NotFound, PerdureError
from perdure.types.requests import new_id
from perdure.worker import background

_Servers = Sequence[schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer | schema.McpServerStdio] | None
_INTERNAL_ERROR = -32603


async def acp(
    *,
    yes: options.Yes = False,
    sandbox: options.Sandbox = False,
    agent: options.AgentName = None,
    model: options.Model = None,
    max_cost: options.MaxCost = None,
) -> None:
    """Be an editor's agent, over the Agent Client Protocol on stdin and stdout.

    A session has the settings that `perdure run` would have in the editor's folder, and the editor's MCP servers too.
    Its id is its conversation's, so the command line and the console can follow it and answer for it.

    - A prompt starts a turn. Images and embedded files are attachments, and a link is its path.
    - A prompt steers a turn that is under way, and takes up a paused one. With a file, it is the next turn.
    - A request for permission is an approval. One that the editor drops is asked again at the next prompt.
    - A question ends the reply, and your next prompt is the answer.
    - Cancelling stops the turn, and keeps its work.
    """
    fields = {"approval": options.approval(yes, sandbox), "agent": agent, "model": model, "max_cost": max_cost}
    async with AsyncExitStack() as stack:
        await run_agent(cast(Agent, _Agent(stack, fields)))


class _Agent:
    def __init__(self, stack: AsyncExitStack, fields: dict[str, Any]) -> None:
        self._stack, self._fields = stack, fields
        self._sessions: dict[str, Session] = {}
        self._one_folder = asyncio.Lock()

    def on_connect(self, editor: Editor) -> None:
        self._editor = editor

    async def initialize(self, **_: Any) -> schema.InitializeResponse:
        capabilities = schema.AgentCapabilities(
            load_session=True,
            prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
            mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
            session_capabilities=schema.SessionCapabilities(list=schema.SessionListCapabilities()),
        )
        about = schema.Implementation(name="perdure", version=version("perdure"))
        return schema.InitializeResponse(
            protocol_version=PROTOCOL_VERSION, agent_capabilities=capabilities, agent_info=about
        )

    async def new_session(self, cwd: str, mcp_servers: _Servers = None, **_: Any) -> schema.NewSessionResponse:
        with _explained():
            self._open(await self._connect(self._stack, cwd, mcp_servers), session_id := new_id())
        return schema.NewSessionResponse(session_id=session_id)

    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: _Servers = None, **_: Any
    ) -> schema.LoadSessionResponse:
        with _explained():
            client = await self._connect(self._stack, cwd, mcp_servers)
            try:
                await client.conversation(session_id, limit=1)
            except NotFound:
                raise RequestError.session_not_found(session_id) from None
            await self._open(client, session_id).load()
        return schema.LoadSessionResponse()

    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        folder, found = cwd or str(Path.cwd()), []
        with _explained():
            async with AsyncExitStack() as stack:
                client = await self._connect(stack, folder)
                page = await client.conversations(delegated=False, order="activity", after=cursor)
                workspace = str(client.settings.workspace)  # several projects may share a home
                for each in page.items:
                    if (await client.turns(conversation_id=each.id, workspace=workspace, limit=1)).items:
                        at = each.updated_at.isoformat()
                        found.append(
                            schema.SessionInfo(session_id=each.id, cwd=folder, title=each.title, updated_at=at)
                        )
        return schema.ListSessionsResponse(sessions=found, next_cursor=page.next)

    async def prompt(self, session_id: str, prompt: Sequence[object], **_: Any) -> schema.PromptResponse:
        with _explained():
            parts = [_part(block) for block in prompt]
            text = "".join(part for part, _ in parts)
            return await self._session(session_id).prompt(text, [file for _, file in parts if file])

    async def cancel(self, session_id: str, **_: Any) -> None:
        await self._session(session_id).cancel()

    def _session(self, session_id: str) -> Session:
        if session_id not in self._sessions:
            raise RequestError.session_not_found(session_id)
        return self._sessions[session_id]

    def _open(self, client: perdure.Client, session_id: str) -> Session:
        if session_id in self._sessions:
            self._sessions[session_id].close()
        session = self._sessions[session_id] = Session(self._editor, client, session_id, self._fields)
        self._stack.enter_context(background.kept_warm(client.settings))
        self._stack.callback(session.close)
        return session

    async def _connect(self, stack: AsyncExitStack, cwd: str, servers: _Servers = None) -> perdure.Client:
        """Open a client as a command would in the editor's folder, whose settings need the same trust."""
        if not (Path(cwd).is_absolute() and Path(cwd).is_dir()):
            raise InvalidRequest(f"cwd: {cwd!r} is not the absolute path of a folder.")
        async with self._one_folder:
            with chdir(cwd):
                if self._fields["approval"] == "sandbox":
                    hosting.check_sandbox()
                return await stack.enter_async_context(hosting.connect(mcp_servers=dict(_entries(servers))))


@contextmanager
def _explained() -> Iterator[None]:
    """An editor shows an error's message, and often nothing else of it."""
    try:
        yield
    except PerdureError as error:
        raise RequestError(_INTERNAL_ERROR, str(error)) from None


def _entries(servers: _Servers) -> Iterator[tuple[str, dict[str, JsonValue]]]:
    """Give the editor's MCP servers as the settings would have them."""
    for each in servers or ():
        if isinstance(each, schema.McpServerStdio):
            env: JsonValue = {variable.name: variable.value for variable in each.env}
            yield each.name, {"command": each.command, "args": [*each.args], "env": env}
        elif not isinstance(each, schema.AcpMcpServer):
            headers: JsonValue = {header.name: header.value for header in each.headers}
            yield each.name, {"url": each.url, "type": each.type, "headers": headers}


def _part(block: object) -> tuple[str, Attachment | None]:
    """Give what a part of a prompt adds to the message, and any file that it brings."""
    match block:
        case schema.TextContentBlock(text=text):
            return text, None
        case schema.ImageContentBlock(data=image):
            return " [image] ", Attachment.model_validate({"data": image})
        case schema.ResourceContentBlock(uri=uri):
            return f" {_named(uri)} ", None
        case schema.EmbeddedResourceContentBlock(resource=file):
            data = file.text.encode(errors="replace") if isinstance(file, schema.TextResourceContents) else file.blob
            attached = Attachment.model_validate({"data": data, "name": _named(file.uri)}) if data.strip() else None
            return f" {_named(file.uri)} ", attached
    raise InvalidRequest("A prompt may hold text, images and files, and no audio.")


def _named(uri: str) -> str:
    return unquote(uri.removeprefix("file://")) if uri.startswith("file://") else uri
