# One image for heads and workers, CPUs and GPUs. Build it from the repository's root:
#   docker build -f cluster/Dockerfile -t specray:0.1.0 .
FROM python:3.11-slim

# Triton compiles C at run time, with these and the base image's Python headers.
# Ray's cluster launcher needs rsync and ssh.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client rsync \
    && rm -rf /var/lib/apt/lists/*

COPY constraints.txt pyproject.toml setup.py MANIFEST.in README.md /source/
COPY kernels /source/kernels
COPY specray /source/specray
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source \
    && rm -rf /source \
    && python -c "import specray_kernels.cpu"

RUN useradd --uid 1000 --create-home specray && install --directory --owner specray /models
USER 1000
# `ray up` mounts its token under the HOME that the image declares, or else under /root.
ENV HOME=/home/specray
WORKDIR /home/specray
# Docker would create the token's folder for root.
RUN mkdir .ray
# Without this file, a head asks the clouds' metadata addresses where it is.
RUN echo '{}' > ray_bootstrap_config.yaml

# The driver comes from the host. NVIDIA's container runtime mounts it only if the first two are
# set. GKE mounts it in /usr/local/nvidia, where Ray, torch and Triton do not look by themselves.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin

# /models is a volume, so that weights and compiled kernels outlive the container.
ENV HF_HOME=/models \
    TRITON_CACHE_DIR=/models/triton \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_AUTH_MODE=token \
    RAY_worker_niceness=0 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1/ \
    RAY_SERVE_THROUGHPUT_OPTIMIZED=1 \
    RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH=2147483647 \
    RAY_SERVE_ENABLE_DIRECT_INGRESS=0

EXPOSE 8000 9000
CMD ["specray", "serve", "--host", "0.0.0.0"]
