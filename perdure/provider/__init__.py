"""The chat/completions client: one tolerant reader on the way in, one table of profiles on the way out."""

from perdure.provider.endpoint import Ask, Endpoint
from perdure.provider.failures import ProviderError
from perdure.provider.reader import Delta, Reply

__all__ = ["Ask", "Delta", "Endpoint", "ProviderError", "Reply"]
