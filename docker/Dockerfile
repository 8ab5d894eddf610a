# Build from the repository's root: docker build -f docker/Dockerfile -t rlvlm .
# Any base will do that has apt, uv, and a python3 with its headers and this vLLM.
ARG BASE=vllm/vllm-openai:v0.32.0
FROM ${BASE}

# Triton and torch.compile build code at run time. Without the verbs libraries, NCCL leaves
# InfiniBand and RoCE unused. Their versions are those of the base's distribution.
# hadolint ignore=DL3008
RUN apt-get update \
  && apt-get install -y --no-install-recommends g++ ibverbs-providers libibverbs1 librdmacm1 \
  && rm -rf /var/lib/apt/lists/*

# Megatron's fused layers: --build-arg TRANSFORMER_ENGINE=2.21.0. It compiles against the base's
# torch, with the CUDA headers of torch's own wheels.
ARG TRANSFORMER_ENGINE=""
COPY scripts/constraints.txt /tmp/
RUN [ -z "$TRANSFORMER_ENGINE" ] || NVTE_PYTORCH_FORCE_BUILD=TRUE NVTE_BUILD_USE_NVIDIA_WHEELS=1 \
  uv pip install --system --break-system-packages --no-cache --no-build-isolation \
  -c /tmp/constraints.txt "transformer-engine[core_cu13,pytorch]==$TRANSFORMER_ENGINE"

WORKDIR /opt/rlvlm
COPY pyproject.toml README.md LICENSE ./
COPY rlvlm rlvlm
COPY trainer trainer
COPY workers workers
COPY configs configs
COPY docker docker
COPY scripts scripts
# Without the second file, a Ray head asks cloud metadata addresses where it runs.
RUN docker/install.sh python3 && echo '{}' > "$HOME/ray_bootstrap_config.yaml"
ENV RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token VLLM_NO_USAGE_STATS=1

WORKDIR /workspace
ENTRYPOINT ["/opt/rlvlm/docker/entrypoint.sh"]
CMD ["--help"]
