"""MCP servers in any sandbox, installed from a cache on the harness."""

from .._install.environments import Installed
from ._process import install
from ._serve import Server, serve, stdio

__all__ = ["Installed", "Server", "install", "serve", "stdio"]
