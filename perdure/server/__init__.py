"""The HTTP service. Each route is a thin call on `perdure.Client`."""

from perdure.server.listener import Address, serving

__all__ = ["Address", "serving"]
