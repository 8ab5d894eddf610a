#!/usr/bin/env bash
# head [OPTION...]            starts a Ray head; the options are those of `ray start`
# worker HOST:PORT [OPTION...]  joins one
# train, eval, check, ...     runs that rlvlm command. Anything else runs as it is.
set -euo pipefail

start() {
  if [[ -z ${RAY_AUTH_TOKEN:-}${RAY_AUTH_TOKEN_PATH:-} ]]; then
    echo "Set RAY_AUTH_TOKEN to the same secret on every node, such as: openssl rand -hex 32" >&2
    exit 2
  fi
  # `ray job stop` waits this long for the checkpoint. Its own default is 3 s.
  export RAY_AUTH_MODE=token RAY_JOB_STOP_WAIT_TIME_S=${RAY_JOB_STOP_WAIT_TIME_S:-900}
  # Ray's sockets would lie under TMPDIR, and a socket's path has at most 107 bytes.
  local scratch=${TMPDIR:-}
  if ((${#scratch} > 30)); then export RAY_TMPDIR=${RAY_TMPDIR:-/tmp}; fi
  exec ray start --block --disable-usage-stats "$@"
}

case "${1:---help}" in
  head) start --head --dashboard-host=127.0.0.1 "${@:2}" ;;
  worker)
    [[ ${2:-} == ?*:* ]] || { echo "usage: worker HOST:PORT [OPTION...]" >&2; exit 2; }
    start --address="$2" "${@:3}"
    ;;
  train | eval | check | play | plan | demonstrate | export | report | --help) exec python3 -m rlvlm "$@" ;;
  *) exec "$@" ;;
esac
