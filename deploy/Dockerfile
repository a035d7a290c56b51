# One image for the SuperLink, the proxy and the sites. Build it from the repository's root.
FROM python:3.12-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /source/
COPY fedmeadow /source/fedmeadow
RUN pip install --no-cache-dir /source && rm -rf /source

# The keys are mounted, and only their owner may read them, so this user takes the owner's id.
ARG UID=1000
RUN useradd --uid "$UID" --home-dir /state meadow \
    && install --directory --owner meadow /state /runs
USER meadow
WORKDIR /state

ENV FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
