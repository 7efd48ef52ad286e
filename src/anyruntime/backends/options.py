"""The types that a backend's config is declared with, and what reads their values."""

from .._core.config import DEFAULT_IMAGE as DEFAULT_IMAGE
from .._core.config import GIB as GIB
from .._core.config import Amount as Amount
from .._core.config import Compose as Compose
from .._core.config import Duration as Duration
from .._core.config import HostPath as HostPath
from .._core.config import Image as Image
from .._core.config import Listed as Listed
from .._core.config import Lowered as Lowered
from .._core.config import Model as Model
from .._core.config import NetworkPolicy as NetworkPolicy
from .._core.config import OptionalDuration as OptionalDuration
from .._core.config import Roles as Roles
from .._core.config import RuntimeConfig as RuntimeConfig
from .._core.config import SandboxPath as SandboxPath
from .._core.config import Text as Text
from .._core.container_options import HOST_GATEWAY as HOST_GATEWAY
from .._core.container_options import ContainerOptions as ContainerOptions
from .._core.container_options import ExtraHosts as ExtraHosts
from .._core.container_options import ImageOptions as ImageOptions
from .._core.container_options import Platform as Platform
from .._core.container_options import Tmpfs as Tmpfs
from .._core.container_options import Ulimits as Ulimits
from .._core.container_options import overlaid as overlaid
from .._core.container_options import parse_tmpfs_options as parse_tmpfs_options
from .._core.policy import Rule as Rule
