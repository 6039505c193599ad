"""Settings, and how they are read."""

from perdure.settings.fields import EMBEDDED, SYSTEM_PROMPT, ModelSettings, Prices, Settings, TriggerSettings
from perdure.settings.parsing import Api, Header, is_secret, read_text, split_rule, vendor_url, webhook_signature
from perdure.settings.secrets import is_secret_file, keep_secret
from perdure.settings.sources import FILES

__all__ = [
    "EMBEDDED",
    "FILES",
    "SYSTEM_PROMPT",
    "Api",
    "Header",
    "ModelSettings",
    "Prices",
    "Settings",
    "TriggerSettings",
    "is_secret",
    "is_secret_file",
    "keep_secret",
    "read_text",
    "split_rule",
    "vendor_url",
    "webhook_signature",
]
