"""Checks of the arguments of `reach_url`."""

from __future__ import annotations

from collections.abc import Mapping


class UrlRequest:
    pass


def url_request(url: str, headers: Mapping[str, str] | None) -> UrlRequest:
    raise NotImplementedError
