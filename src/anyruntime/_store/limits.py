"""How much an image may ask of this machine. docs/images.md lists these."""

DOCUMENT_BYTES = 8 * 2**20
"""This bounds a manifest, an index, a config, or any other reply that is held in memory."""
NESTED_INDEXES = 4
IMAGE_LAYERS = 128
SNAPSHOT_LAYERS = 400
"""overlayfs mounts 500, and a backend adds a few of its own."""
IMAGE_BYTES = 128 * 2**30
"""This bounds an image's downloads, and again its unpacked files."""
LAYER_ENTRIES = 2_000_000
ARCHIVE_ENTRIES = 100_000
UNPACK_MEMORY = 2 * 2**30
