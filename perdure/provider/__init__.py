"""Asking models, in three APIs, from one transcript. `Models` is the way in."""

from perdure.provider.asks import Ask, Delta, ModelInfo, Reply
from perdure.provider.failures import ProviderError
from perdure.provider.models import Models

__all__ = ["Ask", "Delta", "ModelInfo", "Models", "ProviderError", "Reply"]
