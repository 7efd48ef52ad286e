from ..support.reconnecting import lingering, plain  # noqa: F401
