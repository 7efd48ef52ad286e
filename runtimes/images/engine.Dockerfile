# The debian image with a Docker engine, for Compose inside a sandbox. engine.sh needs no registry.
FROM anyruntime-test:debian
RUN apt-get update \
 && apt-get install -y --no-install-recommends docker.io \
 && rm -rf /var/lib/apt/lists/*
