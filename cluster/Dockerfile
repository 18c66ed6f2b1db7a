# One image for heads and workers, CPUs and GPUs. Build it from the repository's root:
#   docker build -f cluster/Dockerfile -t specray:0.1.0 .
FROM python:3.11-slim

# Triton needs a compiler at run time too. Ray's cluster launcher needs rsync and ssh.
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
WORKDIR /home/specray
# Without this file, a head asks the clouds' metadata addresses where it is.
RUN echo '{}' > ray_bootstrap_config.yaml

ENV HF_HOME=/models \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1/ \
    RAY_SERVE_THROUGHPUT_OPTIMIZED=1 \
    RAY_SERVE_ENABLE_DIRECT_INGRESS=0

EXPOSE 8000 9000
CMD ["specray", "serve", "--host", "0.0.0.0"]
