# Build from the repository's root: docker build -f docker/Dockerfile -t rlvlm .
# Any base will do that has apt, uv, and a python3 with its headers and this vLLM.
ARG BASE=vllm/vllm-openai:v0.32.0
FROM ${BASE}

# Triton and torch.compile build code at run time. Without the verbs libraries, NCCL leaves
# InfiniBand and RoCE unused. KubeRay probes a pod with wget where it doesn't use an HTTP probe.
# Their versions are those of the base's distribution.
# hadolint ignore=DL3008
RUN apt-get update \
  && apt-get install -y --no-install-recommends g++ ibverbs-providers libibverbs1 librdmacm1 wget \
  && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/rlvlm

# Megatron's fused layers: --build-arg TRANSFORMER_ENGINE=2.21.0. It compiles against the base's
# torch, with the CUDA headers of torch's own wheels.
ARG TRANSFORMER_ENGINE=""
COPY scripts/constraints.txt scripts/
COPY docker/constraints.sh docker/
RUN [ -z "$TRANSFORMER_ENGINE" ] || { docker/constraints.sh > /tmp/constraints.txt \
  && NVTE_PYTORCH_FORCE_BUILD=TRUE NVTE_BUILD_USE_NVIDIA_WHEELS=1 \
  uv pip install --system --break-system-packages --no-cache --no-build-isolation \
  -c /tmp/constraints.txt "transformer-engine[core_cu13,pytorch]==$TRANSFORMER_ENGINE"; }

COPY pyproject.toml README.md LICENSE ./
COPY rlvlm rlvlm
COPY trainer trainer
COPY workers workers
COPY configs configs
COPY docker docker
COPY scripts scripts
# Without ray_bootstrap_config.yaml, a Ray head asks cloud metadata addresses where it runs.
# KubeRay may start Ray from a login shell, in which Debian resets PATH.
RUN docker/install.sh python3 \
  && echo '{}' > "$HOME/ray_bootstrap_config.yaml" \
  && echo "export PATH=\"$PATH:\$PATH\"" > /etc/profile.d/rlvlm.sh

# For the browser environment: --build-arg CHROMIUM=1. Ubuntu's own package of it is a snap.
ARG CHROMIUM=""
ENV PLAYWRIGHT_BROWSERS_PATH=/opt/playwright
RUN [ -z "$CHROMIUM" ] || { python3 -m playwright install --with-deps --no-shell chromium \
  && rm -rf /var/lib/apt/lists/*; }

ENV RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token VLLM_NO_USAGE_STATS=1
# As in the entrypoint, which KubeRay bypasses: `ray job stop` waits this long for the checkpoint.
ENV RAY_JOB_STOP_WAIT_TIME_S=900

WORKDIR /workspace
ENTRYPOINT ["/opt/rlvlm/docker/entrypoint.sh"]
CMD ["--help"]
