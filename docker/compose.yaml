# On one machine:         docker compose -f docker/compose.yaml up head
# On every other machine: HEAD=10.0.0.1 docker compose -f docker/compose.yaml up worker
# Both need RAY_AUTH_TOKEN, and SHARED: a folder that all the machines mount.
x-node: &node
  image: rlvlm
  build: {context: .., dockerfile: docker/Dockerfile}
  # NCCL and Ray need the host's network. The dashboard still listens only on the head's 127.0.0.1.
  network_mode: host
  ipc: host  # The host's /dev/shm, for NCCL and Ray's object store. Docker's own has 64 MB.
  init: true
  restart: unless-stopped
  ulimits: {memlock: -1, nofile: 65536}
  # InfiniBand or RoCE: set RDMA=/dev/infiniband. The default is a device that every machine has.
  cap_add: [IPC_LOCK]
  devices: ["${RDMA:-/dev/null}"]
  environment:
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to the same secret on every machine}
    HF_HOME: /shared/huggingface
  volumes:
    - ${SHARED:?set it to a folder that every machine mounts}:/shared
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  head:
    <<: *node
    command: [head]
  worker:
    <<: *node
    profiles: [worker]
    command: [worker, "${HEAD:-}:6379"]
