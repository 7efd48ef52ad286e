"""The one image that all contestants use: the Debian test image, plus SWE-ReX's server."""

import hashlib

from ..support.packages import ROOT
from .measuring import IMAGE

WHEELS = ROOT / ".tools" / "swe-rex-wheels"
REPOSITORY = "anyruntime-bench"
INSTALL = "pip install --quiet --break-system-packages --no-index --find-links /wheels swe-rex"


def image_with_swe_rex(engine):
    """It is made once for each base and set of wheels."""
    parts = [engine.images.get(IMAGE).id, *sorted(path.name for path in WHEELS.iterdir())]
    tag = hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    name = f"{REPOSITORY}:{tag}"
    if not engine.images.list(name):
        container = engine.containers.create(
            IMAGE, INSTALL, network_mode="none", volumes=[f"{WHEELS}:/wheels:ro"]
        )
        try:
            container.start()
            assert container.wait()["StatusCode"] == 0, container.logs().decode()
            container.commit(REPOSITORY, tag, changes='CMD ["sh"]')
        finally:
            container.remove(force=True)
    return name
