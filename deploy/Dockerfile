# One image for the SuperLink, the proxy and the sites. Build it from the repository's root.
# Any Debian from 12 on serves as the base.
ARG BASE=docker.io/library/debian:bookworm-slim
FROM $BASE

RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates nginx-light python3-venv \
    && apt-get clean && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/fedmeadow
ENV PATH=/opt/fedmeadow/bin:$PATH

# The CPU build spares several GB. For NVIDIA GPUs, give https://pypi.org/simple.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# What a site may be asked to read or to train. The names are those of pyproject.toml.
ARG EXTRAS=dicom,excel,privacy,readstat,text,timm
COPY pyproject.toml deploy/requirements.py /source/
RUN cd /source \
    && python requirements.py "$EXTRAS" >requirements.txt \
    && pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX" torch torchvision \
    && pip install --no-cache-dir --requirement requirements.txt

COPY README.md LICENSE /source/
COPY fedmeadow /source/fedmeadow
RUN pip install --no-cache-dir --no-deps /source && rm -rf /source

# Only their owner may read the mounted keys, so the image must run under any user id.
ARG UID=1000
RUN useradd --non-unique --uid "$UID" --home-dir /state meadow \
    && install --directory --mode 1777 /state /state/.flwr /runs
USER meadow
WORKDIR /state

ENV HOME=/state USER=meadow FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
