# Build from the repository's root: docker build -f docker/Dockerfile -t rlvlm .
FROM vllm/vllm-openai:v0.32.0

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
