"""A worker's models: the default endpoint, and each `[models.NAME]`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from perdure.errors import SettingsError
from perdure.provider import prices
from perdure.provider.asks import Ask, Delta, Model, ModelInfo, Reply
from perdure.provider.endpoint import Endpoint
from perdure.provider.failures import ProviderError
from perdure.provider.outgoing import Transcripts
from perdure.provider.response import Patience
from perdure.settings import ModelSettings, Settings, vendor_url
from perdure.text import clean, digest, headline, redact
from perdure.types.events import Event

DEFAULT_WINDOW = 128_000


class Models:
    def __init__(
        self, settings: Settings, *, embedded_url: str | None = None, embedded_window: int | None = None
    ) -> None:
        """With `embedded_url`, the default endpoint is the embedded model's server."""
        self._settings = settings
        self._transcripts = Transcripts()
        self._model = functools.lru_cache(256)(self._describe)
        default = _embedded(settings, embedded_url, embedded_window) if embedded_url else settings
        for model in (settings, *settings.models.values()):
            if unknown := [name for name in model.fallback if name not in settings.models]:
                raise SettingsError(f"fallback: there is no model {unknown[0]!r}. Add a [models.{unknown[0]}] table.")
        self._default = self._open(default)
        self._named = {name: self._open(_named(name, settings)) for name in settings.models}

    def chain(self, name: str) -> list[ModelInfo]:
        """The model, and then those to fall back on, each once."""
        names = [name]
        for each in names:
            names += [other for other in dict.fromkeys(self._endpoint(each).settings.fallback) if other not in names]
        return [self._model(each) for each in names]

    async def ask(
        self, ask: Ask, on_delta: Callable[[Delta], None], on_notice: Callable[[Event], None] = lambda event: None
    ) -> Reply:
        """Stream one reply, or raise `ProviderError`. Cancelling closes the request."""
        with self._plain_errors():
            return await self._endpoint(ask.model).ask(ask, self._model(ask.model), on_delta, on_notice)

    async def offered(self, name: str) -> list[str]:
        """The models that this model's endpoint lists."""
        with self._plain_errors():
            return await self._endpoint(name).connection.models()

    def api_of(self, name: str) -> str:
        return self._endpoint(name).api

    async def aclose(self) -> None:
        for endpoint in (self._default, *self._named.values()):
            await endpoint.connection.aclose()

    def _open(self, model: ModelSettings) -> Endpoint:
        stall = self._settings.stall_timeout
        patience = Patience(self._settings.first_delta_timeout or 6 * stall, stall)
        return Endpoint(model, model.base_url or vendor_url(model.model), patience, self._transcripts, self._plain)

    def _endpoint(self, name: str) -> Endpoint:
        return self._named.get(name, self._default)

    def _describe(self, name: str) -> Model:
        endpoint = self._endpoint(name)
        settings, profile = endpoint.settings, endpoint.profile
        if name not in self._named and name != settings.model:
            settings = settings.model_copy(update={"model": name, "prices": None})
        url = str(endpoint.url.copy_with(userinfo=b"", query=None))
        listing = prices.Listing() if profile.is_local else prices.look_up(settings.model, url)
        tariff = prices.configured(settings.prices) if settings.prices else listing.tariff
        return Model(
            name=name,
            window=settings.context_tokens or listing.window or DEFAULT_WINDOW,
            priced=bool(tariff or profile.reports_cost),
            settings=settings,
            api=endpoint.api,
            profile=profile,
            origin=digest(endpoint.api, url, settings.model)[:12],
            tariff=tariff,
        )

    def _plain(self, words: str) -> str:
        return headline(clean(redact(words, self._settings.secrets)), 500)

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """The one way out for failures: short, with no secret, and with no chain that might hold one."""
        try:
            yield
        except ProviderError as error:
            raise ProviderError(error.kind, self._plain(str(error)), error.retry_after, error.window) from None


def _named(name: str, settings: Settings) -> ModelSettings:
    """A table takes nothing that belongs to the default endpoint, least of all its key."""
    table = settings.models[name]
    shared = ["reasoning_effort", "max_output_tokens"]
    if name == settings.model:
        shared += ["context_tokens", "prices", "fallback"]
    defaults = {"model": name, **{field: getattr(settings, field) for field in shared}}
    return table.model_copy(
        update={field: value for field, value in defaults.items() if field not in table.model_fields_set}
    )


def _embedded(settings: Settings, url: str, window: int | None) -> ModelSettings:
    # Ollama overrides the model's own temperature with 1.
    own = {"provider": "ollama", "api_key": None, "extra_body": {"temperature": 0, **settings.extra_body}}
    return settings.model_copy(update={**own, "base_url": url, "context_tokens": settings.context_tokens or window})
