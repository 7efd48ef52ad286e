"""The type of an option that names an image for the store."""

from __future__ import annotations

import os
from typing import Annotated

from pydantic import AfterValidator

from .._core.config import Text
from .._core.profiles import base_folder
from .references import ARCHIVE, LAYOUT, parse_reference


def _checked(name: str) -> str:
    """A relative path is made absolute, as it starts from its profile's folder."""
    reference = parse_reference(name)
    if reference.kind not in (ARCHIVE, LAYOUT):
        return name
    path = os.path.expanduser(name.partition(":")[2].strip())
    return parse_reference(f"{reference.kind}:{os.path.join(base_folder.get(), path)}").name


StoredImageName = Annotated[Text, AfterValidator(_checked)]
