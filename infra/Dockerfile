# From the repository's root: docker build -f infra/Dockerfile -t fishray:0.2.0 .
# One image serves head, CPU and GPU nodes: torch's wheels carry their own CUDA libraries.
FROM python:3.14-slim-trixie

# OpenCV links libGL and glib. KubeRay's health probes use wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgl1 libglib2.0-0t64 wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY fishray /src/fishray
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src
COPY jobs /opt/fishray/jobs

RUN useradd --create-home --uid 1000 fishray
USER 1000
WORKDIR /home/fishray

# With this file Ray does not probe cloud metadata addresses.
RUN echo '{}' > ray_bootstrap_config.yaml
# Even with statistics off, a head posts one report. This sends it to a closed port of its own.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not register its libraries.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

CMD ["fishray", "--help"]
