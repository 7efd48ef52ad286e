# The test image with bash but no Python or coreutils, from public bases. bash.sh needs no registry.
FROM debian:bookworm-slim AS packages
RUN apt-get update && apt-get install -y --no-install-recommends bash-static

FROM busybox:musl
COPY --from=packages /bin/bash-static /bin/bash
