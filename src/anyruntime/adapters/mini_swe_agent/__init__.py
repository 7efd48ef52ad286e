"""mini-swe-agent's `environment_class`: `anyruntime.adapters.mini_swe_agent.Environment`."""

from ._config import Config
from ._environment import Environment

__all__ = ["Config", "Environment"]
