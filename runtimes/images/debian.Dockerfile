# The test image that has Python, from a public base. debian.sh makes it with no registry.
FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends python3 python3-pip procps ca-certificates curl git \
 && rm -rf /var/lib/apt/lists/*
