"""The process that downloads a program or the model: `conda PACKAGE PREFIX`, or `hub REPOSITORY REVISION FILE…`.

Its libraries weigh 100 MB, and a production worker needs none of them. So they are not installed with perdure:
`programs.download` installs them into the cache on first use, and runs this with them on its path.
It prints its result, or else why it failed.
"""

import asyncio
import os
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn

from perdure.embedded.model import INSTEAD
from perdure.embedded.programs import NOT_FOUND, announce
from perdure.proxies import proxy_for


async def install(package: str, prefix: str) -> str:
    import rattler

    records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    size = sum(record.size or 0 for record in records)
    announce(f"Downloading {Path(prefix).name} from conda-forge ({size / 1e6:.0f} MB, once).")
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())
    return prefix


def fetch(repository: str, revision: str, *names: str) -> str:
    """Download these files into Hugging Face's own cache, and give their paths, one a line."""
    import httpx2
    import huggingface_hub as hub
    from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError, RepositoryNotFoundError

    def client() -> httpx2.Client:
        proxy, roots = proxy_for(hub.constants.ENDPOINT), httpx2.create_ssl_context()
        return httpx2.Client(follow_redirects=True, timeout=None, trust_env=False, proxy=proxy, verify=roots)

    def is_here(name: str) -> bool:
        return isinstance(hub.try_to_load_from_cache(repository, name, revision=revision), str)

    try:
        hub.get_session()
    except (ValueError, ImportError, httpx2.InvalidURL):  # It fails even on a proxy variable that does not apply.
        hub.set_client_factory(client)
    try:
        if missing := [name for name in names if not is_here(name)]:
            found = (hub.hf_hub_download(repository, name, revision=revision, dry_run=True) for name in missing)
            size = sum(each.file_size or 0 for each in found)
            announce(f"Downloading the embedded model, {repository} ({size / 1e9:.1f} GB, once). {INSTEAD}")
        paths = (
            hub.hf_hub_download(repository, name, revision=revision, local_files_only=not missing) for name in names
        )
        return "\n".join(paths)
    except (HFValidationError, RemoteEntryNotFoundError, RepositoryNotFoundError) as error:
        _leave(NOT_FOUND, error)


def _leave(code: int, said: object) -> NoReturn:
    """Leave at once. A thread of py-rattler's may still be inside Python, and would abort an ordinary exit."""
    print(said, flush=True)
    os._exit(code)


def _leave_with_the_parent() -> None:
    """Wait for stdin to close. The parent's lock goes with it, so another process may then begin the same download."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_leave_with_the_parent, daemon=True).start()
    try:
        _leave(0, asyncio.run(install(*sys.argv[2:])) if sys.argv[1] == "conda" else fetch(*sys.argv[2:]))
    except Exception as error:  # The libraries' errors share no base class.
        _leave(1, error)
