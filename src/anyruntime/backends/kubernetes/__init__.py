"""The Kubernetes backend runs each sandbox in a pod of its own."""

from ._config import KubernetesConfig
from ._runtime import KubernetesRuntime

__all__ = ["KubernetesConfig", "KubernetesRuntime"]
