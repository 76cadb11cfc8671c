# From the repository's root:  docker build -f cluster/Dockerfile -t multigpu .
# The CUDA libraries come as wheels, and NVIDIA's container runtime adds the host's driver.
ARG BASE=python:3.12-slim-bookworm
FROM ${BASE}

# cluster,cuda12 for an older driver; cluster alone for the CPU.
ARG EXTRAS=cluster,cuda13

WORKDIR /opt/multigpu
COPY pyproject.toml README.md ./
COPY multigpu multigpu
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir ".[${EXTRAS}]" \
    && useradd --uid 1000 --create-home multigpu
COPY cluster/*.py cluster/

ENV PATH=/opt/venv/bin:${PATH} NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/multigpu
CMD ["multigpu", "demo"]
