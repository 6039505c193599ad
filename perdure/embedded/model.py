"""The embedded model: weights from Hugging Face, imported once into Ollama with a template for tool calls."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from perdure.embedded.programs import announce, cache, download, find_program, is_filled, once, version_of
from perdure.embedded.supervisor import Recipe
from perdure.errors import NotFound, SettingsError, Unavailable
from perdure.settings import EMBEDDED, Settings
from perdure.text import digest, headline

CONTEXT_TOKENS = 8192
_CANNOT_IMPORT = (0, 34, 1)

# The repositories also hold ONNX copies, several times the size.
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "model.safetensors")
_PINNED = {"HuggingFaceTB/SmolLM2-1.7B-Instruct": "31b70e2e869a7173562077fd711b654946d38674"}
"""The commit of the default model that perdure is tested with."""
INSTEAD = "To use a real provider instead, set PERDURE_MODEL, PERDURE_BASE_URL and PERDURE_API_KEY."

# SmolLM2 was trained to see tools inside <tools> and to call them inside <tool_call>. It knows no role for results,
# so each is a user message that asks for an answer: left to itself, it would call the tool again.
_TEMPLATE = """<|im_start|>system
{{ .System }}{{ if .Tools }}

You have access to the following tools:
<tools>{{ .Tools }}</tools>

To call tools, reply in exactly this format, with no other text:
<tool_call>[{"name": "tool_name", "arguments": {"argument": "value"}}]</tool_call>{{ end }}<|im_end|>
{{ range .Messages }}{{ if eq .Role "user" }}<|im_start|>user
{{ .Content }}<|im_end|>
{{ else if eq .Role "assistant" }}<|im_start|>assistant
{{ .Content }}{{ if .ToolCalls }}<tool_call>[{{ range $i, $call := .ToolCalls }}{{ if $i }}, {{ end -}}
{"name": "{{ $call.Function.Name }}", "arguments": {{ $call.Function.Arguments }}}
{{- end }}]</tool_call>{{ end }}<|im_end|>
{{ else if eq .Role "tool" }}<|im_start|>user
The tool returned:
{{ .Content }}

Now answer my request in one plain sentence, without calling a tool.<|im_end|>
{{ end }}{{ end }}<|im_start|>assistant
"""
_DEFINITION = {
    "model": EMBEDDED,
    "quantize": "q8_0",
    "template": _TEMPLATE,
    "parameters": {
        "num_ctx": CONTEXT_TOKENS,
        "num_predict": 1024,
        "repeat_penalty": 1,  # none: Ollama's own has the model make up a path rather than repeat the user's
        "stop": ["<|im_end|>", "<|im_start|>"],
    },
}


def serve(settings: Settings, start: Callable[[str, Recipe], list[int]]) -> str:
    """Start Ollama, see that it has the model, and give its URL. Homes share the imported model."""
    repository, folder = settings.embedded_model, _folder(settings)
    try:
        with once(folder) as needed:
            program = find_program("ollama", "ollama", settings.ollama_binary)
            if needed and settings.ollama_binary and version_of("ollama", program) >= _CANNOT_IMPORT:
                raise SettingsError(
                    f"{program} cannot import the embedded model: from 0.34.1 on, Ollama does not convert its weights. "
                    "Remove PERDURE_OLLAMA_BINARY, and perdure installs one that does."
                )
            files = _download(repository) if needed else []
            [port] = start(f"ollama-{folder.name}", _recipe(program, folder))
            url = f"http://127.0.0.1:{port}"
            if needed:
                announce(f"Importing {repository} into Ollama (a minute or two, once).")
                _import(files, url)
                _prune(folder)
    except OSError as error:
        raise Unavailable(f"Cannot keep the embedded model in {folder}: {error}. {INSTEAD}") from None
    return url


def is_imported(settings: Settings) -> bool:
    return is_filled(_folder(settings))


def _folder(settings: Settings) -> Path:
    """Name the model's folder after all that shapes the model."""
    return cache() / "models" / digest(settings.embedded_model, json.dumps(_DEFINITION))[:8]


def _recipe(program: Path, folder: Path) -> Recipe:
    env = {
        "OLLAMA_HOST": "127.0.0.1:{port}",
        "OLLAMA_MODELS": str(folder),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NOPRUNE": "1",  # another home's server may be importing into the same folder
        "HOME": str(folder),  # Ollama writes a key pair there
    }
    return Recipe(argv=[str(program), "serve"], env=env, ports=["{port}"])


def _download(repository: str) -> list[Path]:
    try:
        return [*map(Path, download("hub", repository, _PINNED.get(repository, "main"), *_FILES).splitlines())]
    except NotFound:
        problem = f"Hugging Face has no SmolLM2 model named {repository!r}."
        raise SettingsError(f"{problem} Correct or remove PERDURE_EMBEDDED_MODEL.") from None
    except Unavailable as error:
        problem = f"Cannot download {repository}: {headline(str(error), 300)}"
        raise Unavailable(f"{problem}\nCheck the network and the disk, and run this again. {INSTEAD}") from None


def _import(files: list[Path], url: str) -> None:
    import httpx

    try:
        with httpx.Client(base_url=url, timeout=None, trust_env=False) as ollama:
            blobs = {}
            for path in files:
                with path.open("rb") as file:
                    blobs[path.name] = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
                    file.seek(0)
                    if not ollama.head(f"/api/blobs/{blobs[path.name]}").is_success:
                        ollama.post(f"/api/blobs/{blobs[path.name]}", content=file).raise_for_status()
            ollama.post("/api/create", json={**_DEFINITION, "files": blobs, "stream": False}).raise_for_status()
    except httpx.HTTPError as error:
        cause = error.response.text if isinstance(error, httpx.HTTPStatusError) else repr(error)
        raise Unavailable(
            f"Ollama could not import the embedded model: {headline(cause, 300)}\n"
            f"It needs about 10 GB free in {cache()} for a moment. Run this again. {INSTEAD}"
        ) from None


def _prune(folder: Path) -> None:
    """Remove the gigabytes of unquantised copies that an import leaves behind."""
    manifests = "".join(path.read_text() for path in folder.glob("manifests/**/latest"))
    for blob in folder.glob("blobs/*"):
        if blob.name.replace("-", ":") not in manifests:
            blob.unlink()
