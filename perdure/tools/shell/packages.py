"""What package managers need in the sandbox: caches, their settings less the credentials, and the hosts of an index.

Only the user's and the system's settings name an index. A command can write the project's.
"""

import configparser
import html
import os
import re
import shlex
import shutil
import ssl
import subprocess
import sys
import threading
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

import cachetools
import httpx

from perdure.proxies import proxy_for
from perdure.settings import Settings
from perdure.settings.sources import config_home
from perdure.tools import paths
from perdure.tools.shell import proxy

PRESETS = ("pypi", "npm")
_CACHE = paths.TMP / ".cache"
_CACHES = {
    "XDG_CACHE_HOME": ".cache",
    "npm_config_cache": ".npm",
    "YARN_GLOBAL_FOLDER": ".yarn/berry",
    "CARGO_HOME": ".cargo",
    "GOMODCACHE": "go/pkg/mod",
}
"""The variable that moves each cache, and where in the home it usually is."""
_FOLLOWING = ("PIP_CACHE_DIR", "UV_CACHE_DIR", "YARN_CACHE_FOLDER", "GOCACHE", "POETRY_CACHE_DIR", "NPM_CONFIG_CACHE")
"""Where these are not set, their caches follow one of the above."""
_SEEDS = {
    "CARGO_HOME": (
        "Cargo.toml",
        'mkdir -p "$new/registry"; cp -r --parents config config.toml registry/index git/db "$new"; '
        'cp -rs "$PWD/registry/cache" "$new/registry"',
    ),
    "GOMODCACHE": (
        "go.mod",
        'mkdir -p "$new/cache"; cp -rs "$PWD/cache/download" "$new/cache"; '
        'find "$new" -type l "(" -name "*.lock" -o -name list -o -path "*/sumdb/*" ")" -delete',
    ),
}
"""The file of a project that needs a cache in order to build, and how to fill a new cache from within the user's."""
_PIP_INDEXES = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL")
_PIP_EXTRAS = ("PIP_EXTRA_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL")
_NPM_INDEXES = ("npm_config_registry", "NPM_CONFIG_REGISTRY")
_CERTIFICATES = ("PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "npm_config_cafile")
_URL = re.compile(r"""https?://[^\s"'<>]+""")
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_LINK = re.compile(r"""(?:href=|"(?:url|tarball)":\s*)["']([^"']+)""")
_ASKING_SECONDS = 10


def environment(settings: Settings, workspace: Path) -> dict[str, str]:
    """Give the variables that move read-only caches to /tmp, and those that name an index, less its login."""
    given = settings.environment
    moved = {name: str(_CACHE / name.lower()) for name in _read_only_caches(settings, workspace)}
    if "XDG_CACHE_HOME" in moved:
        moved["XDG_CACHE_HOME"] = str(_CACHE)
    if store := pnpm_store(settings, workspace):
        moved |= dict.fromkeys(("npm_config_store_dir", "pnpm_config_store_dir"), str(store))
    indexes = (*_PIP_INDEXES, *_PIP_EXTRAS, *_NPM_INDEXES)
    return moved | {name: _LOGIN.sub("", given[name]) for name in indexes if name in given}


def pnpm_store(settings: Settings, workspace: Path) -> Path | None:
    """Give the store for a project of pnpm's. It has the path of the user's, which node_modules is tied to."""
    given = settings.environment
    if not (workspace / "pnpm-lock.yaml").exists():
        return None
    usual = Path(given.get("PNPM_HOME") or Path(given.get("XDG_DATA_HOME") or Path.home() / ".local/share", "pnpm"))
    store = Path(_npm_settings(given).get("store-dir") or usual / "store").expanduser()
    return store if store.is_absolute() and store.is_dir() else _CACHE / "pnpm-store"


def seeding(settings: Settings, workspace: Path) -> str:
    """Give commands that fill new caches from the user's, once, so that a project still builds with no network."""
    caches, script = _read_only_caches(settings, workspace), ""
    for name, (manifest, steps) in _SEEDS.items():
        if name not in caches or not caches[name].is_dir():
            continue
        if (workspace / manifest).exists() or paths.git(workspace, "ls-files", f"*/{manifest}"):
            old = shlex.quote(str(caches[name]))
            script += f'(new=${name}; [ ! -e "$new" ] && cd {old} && {{ {steps}; }}) >/dev/null 2>&1\n'
    return script


def _read_only_caches(settings: Settings, workspace: Path) -> dict[str, Path]:
    given, extra = settings.environment, settings.writable_paths
    caches = {name: Path(given.get(name) or Path.home() / usual) for name, usual in _CACHES.items()}
    caches |= {name: Path(given[name]) for name in _FOLLOWING if given.get(name)}
    return {
        name: cache
        for name, cache in caches.items()
        if cache.is_absolute() and not cache.is_relative_to(paths.original(settings, workspace))
        if not any(cache.is_relative_to(each) or each.is_relative_to(cache) for each in extra)
    }


def settings_files(settings: Settings) -> dict[Path, bytes]:
    """Give each file of pip's, uv's and npm's settings as a command sees it: with no credentials and no proxy."""
    given, shown = settings.environment, {}
    for path in (*_pip_files(given), *_uv_files(given), _npm_file(given)):
        if text := _read(path):
            lines = _LOGIN.sub("", text).splitlines(keepends=True)
            shown[paths.real(path)] = "".join(line for line in lines if not _is_withheld(line, settings)).encode()
    return shown


def _is_withheld(line: str, settings: Settings) -> bool:
    name, is_setting, value = (each.strip() for each in line.partition("="))
    is_secret = name.startswith(("//", "_")) or settings.is_secret_variable(name, value)
    return line.lstrip().startswith(("#", ";")) or bool(is_setting and (is_secret or name.lower().endswith("proxy")))


def certificates(settings: Settings) -> list[Path]:
    """List the files of authorities that the user's package managers trust."""
    given = settings.environment
    named = [*map(given.get, _CERTIFICATES), _pip_settings(given).get("cert"), _npm_settings(given).get("cafile")]
    return [Path(each) for each in named if each and os.path.isabs(each) and os.path.isfile(each)]  # noqa: PTH113, PTH117


def hosts(preset: str, settings: Settings, workspace: Path) -> list[str]:
    """List the hosts that `pypi` or `npm` stands for: the user's indexes, and where those keep their files."""
    given = settings.environment
    main, extra = _pypi_indexes(given) if preset == "pypi" else _npm_indexes(given)
    # These programs run outside the sandbox, so none may come from where a command can write.
    writable = [workspace, paths.original(settings, workspace), *settings.writable_paths]
    on_path = [paths.real(Path(each)) for each in os.get_exec_path(given) if each.startswith("/")]
    safe = os.pathsep.join(str(each) for each in on_path if not any(map(each.is_relative_to, writable)))
    trusted, found = tuple(certificates(settings)), []
    for url in [*(main or _default_index(preset, safe)), *extra]:
        with suppress(ValueError):  # it is no URL, and the package manager will say so
            found += [_host(url), *_file_hosts(_Index(preset, url, proxy_for(url, given), trusted))]
    return list(dict.fromkeys(found))


def _pypi_indexes(given: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Give the indexes that replace the default one, and those that add to it."""
    pip = _pip_settings(given)
    main = [given.get("PIP_INDEX_URL") or pip.get("index-url"), *map(given.get, _PIP_INDEXES)]
    extra = [pip.get("extra-index-url"), *map(given.get, _PIP_EXTRAS)]
    for path in _uv_files(given):
        with suppress(tomllib.TOMLDecodeError, AttributeError, TypeError):
            uv = tomllib.loads(_read(path))
            for table in (uv, uv.get("pip", {})):
                main.append(table.get("index-url"))
                extra += table.get("extra-index-url", [])
            for index in uv.get("index", []):
                (main if index.get("default") else extra).append(index.get("url"))
    return _urls(main), _urls(extra)


def _npm_indexes(given: Mapping[str, str]) -> tuple[list[str], list[str]]:
    npm = _npm_settings(given)
    main = _urls([*map(given.get, _NPM_INDEXES), npm.get("registry")])[:1]
    return main, _urls([value for name, value in npm.items() if name.endswith(":registry")])


def _urls(values: list[str | None]) -> list[str]:
    return list(dict.fromkeys(url for value in values for url in _URL.findall(_LOGIN.sub("", str(value)))))


@cachetools.cached(cachetools.TTLCache(16, ttl=600), lock=threading.Lock())
def _default_index(preset: str, path: str) -> list[str]:
    """Ask a package manager which index it uses when it is told of none."""
    python = str(Path(sys.base_prefix, "bin/python3"))
    ways = {
        "pypi": [
            ([python, "-I", "-m", "pip", "install", "--help"], r"--index-url .*?\(default (http[^\s)]+)"),
            (["pip3", "install", "--help"], r"--index-url .*?\(default (http[^\s)]+)"),
            (["uv", "help", "pip", "install"], r"by default: <?(http[^\s)>]+)"),
        ],
        "npm": [(["npm", "config", "get", "registry", "--no-update-notifier"], r"(http\S+)")],
    }
    environment = {"PATH": path, "HOME": str(Path.home()), "COLUMNS": "1000"}
    for (name, *arguments), pattern in ways[preset]:
        with suppress(OSError, subprocess.SubprocessError):
            argv = [shutil.which(name, path=path) or os.devnull, *arguments]
            done = subprocess.run(
                argv, cwd="/", env=environment, input="", capture_output=True, text=True, timeout=_ASKING_SECONDS
            )
            if found := re.search(pattern, done.stdout):
                return _urls([found[1]])
    return []


class _Index(NamedTuple):
    preset: str
    url: str
    proxy: str | None
    certificates: tuple[Path, ...]


def _kept_until(index: object, found: list[str], now: float) -> float:
    return now + (600 if found else 30)  # with none, the index did not answer


@cachetools.cached(cachetools.TLRUCache(64, _kept_until), lock=threading.Lock())
def _file_hosts(index: _Index) -> list[str]:
    """Give the hosts that an index sends its clients to."""
    found: list[str] = []
    with suppress(httpx.HTTPError, httpx.InvalidURL, OSError):
        for url in _way_to_a_file(index):
            found += [_host(url)] if _URL.match(url) else []
    return found


def _way_to_a_file(index: _Index) -> Iterator[str]:
    """Yield each URL on the way to one package's file. No file is fetched."""
    trust = ssl.create_default_context()
    for path in index.certificates:
        trust.load_verify_locations(path)
    base = index.url.rstrip("/") + "/"
    client = httpx.Client(
        verify=trust, proxy=index.proxy, timeout=_ASKING_SECONDS, follow_redirects=True, trust_env=False
    )
    with client:
        # Nearly every index has the package manager itself. One that does not is small, and its list is short.
        page = client.get(urljoin(base, "pip/" if index.preset == "pypi" else "npm/latest"))
        if index.preset == "pypi" and page.status_code == 404 and (projects := _links(client.get(base))):
            page = client.get(projects[0])
        if page.is_server_error:
            return
        yield from (str(each.url) for each in (*page.history, page))
        for file in _links(page, "tarball" if index.preset == "npm" else "")[-1:]:
            yield file
            with client.stream("GET", file) as answer:
                yield from (str(each.url) for each in (*answer.history, answer))


def _links(page: httpx.Response, kind: str = "") -> list[str]:
    found = _LINK.finditer(page.text if page.is_success else "")
    return [urljoin(str(page.url), html.unescape(link[1])) for link in found if kind in link[0].partition(":")[0]]


def _host(url: str) -> str:
    parts = urlsplit(url)
    if not parts.hostname or "*" in parts.hostname:
        raise ValueError(url)
    return proxy.named(parts.hostname, parts.port or proxy.WEB_PORTS[0])


def _pip_files(given: Mapping[str, str]) -> list[Path]:
    """List pip's files of settings, the weakest first."""
    named = [Path(given["PIP_CONFIG_FILE"])] if given.get("PIP_CONFIG_FILE") else []
    systems = [*(each / "pip/pip.conf" for each in _system_folders(given)), Path("/etc/pip.conf")]
    users = [Path.home() / ".pip/pip.conf", config_home(given) / "pip/pip.conf"]
    return [] if named == [Path(os.devnull)] else [*systems, *users, *named]


def _uv_files(given: Mapping[str, str]) -> list[Path]:
    usual = [each / "uv/uv.toml" for each in (Path("/etc"), *_system_folders(given), config_home(given))]
    return [Path(given["UV_CONFIG_FILE"])] if given.get("UV_CONFIG_FILE") else usual


def _npm_file(given: Mapping[str, str]) -> Path:
    return Path(given.get("npm_config_userconfig") or given.get("NPM_CONFIG_USERCONFIG") or Path.home() / ".npmrc")


def _system_folders(given: Mapping[str, str]) -> list[Path]:
    return [Path(each) for each in (given.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]


def _pip_settings(given: Mapping[str, str]) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    for path in _pip_files(given):
        with suppress(configparser.Error):
            parser.read_string(_read(path))
    sections = [parser[name] for name in ("global", "install") if name in parser]
    return {name.replace("_", "-"): value for section in sections for name, value in section.items()}


def _npm_settings(given: Mapping[str, str]) -> dict[str, str]:
    pairs = (line.partition("=") for line in _read(_npm_file(given)).splitlines() if not line.startswith(("#", ";")))
    return {name.strip(): value.strip().strip("\"'") for name, _, value in pairs}


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace") if path.is_absolute() and path.is_file() else ""
    return ""
