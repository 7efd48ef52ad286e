"""One pod for each sandbox."""

from ._config import KubernetesConfig
from ._runtime import KubernetesRuntime

__all__ = ["KubernetesConfig", "KubernetesRuntime"]
