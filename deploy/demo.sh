#!/usr/bin/env bash
# demo.sh up | down: a run on three site containers behind the proxy. See docs/guides/deploying.md.
set -euo pipefail
cd "$(dirname "$0")"

# Names of its own, so that `down` cannot touch a real deployment.
export COMPOSE_PROJECT_NAME=fedmeadow-demo FEDMEADOW_IMAGE=localhost/fedmeadow-demo
export FEDMEADOW_DIR=$PWD/demo FEDMEADOW_LISTEN=127.0.0.1:18443
export FEDMEADOW_NET=${FEDMEADOW_NET:-10.213.85}

fail() { echo "Error: $*" >&2; exit 1; }

if [ -z "${ENGINE:-}" ]; then
  if docker info >/dev/null 2>&1; then ENGINE=docker; else ENGINE=podman; fi
fi
command -v "$ENGINE" >/dev/null || fail "The demo needs a running Docker, or Podman."
if command -v docker-compose >/dev/null; then COMPOSE=(docker-compose); fi
if docker compose version >/dev/null 2>&1; then COMPOSE=(docker compose); fi
[ -n "${COMPOSE:-}" ] || fail "The demo needs Docker Compose 2 or later, with Podman too."

# Compose speaks Docker's API, which Podman offers on request. A Podman machine has it already.
if [ "$ENGINE" = podman ] && [ "$(uname)" = Linux ]; then
  sockets=$(mktemp -d)
  podman system service --time=0 "unix://$sockets/api" 2>"$sockets/log" &
  trap 'kill $!; rm -rf "$sockets"' EXIT
  until [ -S "$sockets/api" ]; do
    kill -0 $! 2>/dev/null || fail "Podman's service did not start: $(cat "$sockets/log")"
    sleep 0.1
  done
  export DOCKER_HOST=unix://$sockets/api
fi

compose() { "${COMPOSE[@]}" --progress quiet "$@"; }

alone() {
  "$ENGINE" run --rm --pull=never --network=none --user "${FEDMEADOW_UID:-0}" \
    --volume "$FEDMEADOW_DIR:/demo:z" "$FEDMEADOW_IMAGE" "$@"
}

# Not attached through Compose, which under Podman loses the exit status and keeps a core busy.
operator() {
  local id status
  id=$(compose run --detach -T operator "$@")
  "$ENGINE" logs --follow "$id"
  status=$("$ENGINE" wait "$id")
  "$ENGINE" rm "$id" >/dev/null
  [ "$status" = 0 ] || fail "'$*' ended with $status. The containers are still up, with their logs."
}

up() {
  [ ! -e "$FEDMEADOW_DIR" ] || fail "$FEDMEADOW_DIR exists. Run 'make demo-down' first."
  # shellcheck disable=SC2086  # several words
  "$ENGINE" build --tag "$FEDMEADOW_IMAGE" --file Dockerfile ${BUILD_FLAGS:-} ..
  mkdir -p "$FEDMEADOW_DIR/runs"
  # This user's id, as a container sees it. Under a rootless engine it is 0.
  FEDMEADOW_UID=$(alone stat --format=%u /demo)
  export FEDMEADOW_UID
  alone fedmeadow partition --set partition.clients=3 --set rounds=10 --out /demo
  alone fedmeadow federation create /demo/federation --host localhost \
    --sites client-0,client-1,client-2
  mv "$FEDMEADOW_DIR/experiment.toml" "$FEDMEADOW_DIR/runs"

  compose up --detach --no-build superlink proxy
  operator timeout 120 bash -c 'until : </dev/tcp/superlink/8000; do sleep 1; done 2>/dev/null'
  operator fedmeadow federation register /credentials --superlink federation
  compose up --detach --no-build
  operator fedmeadow run /runs/experiment.toml --superlink federation --out /runs/demo
  echo "The report is $FEDMEADOW_DIR/runs/demo/report.html. 'make demo-down' removes it all."
}

down() {
  compose --profile operator down --volumes --remove-orphans
  if "$ENGINE" image inspect "$FEDMEADOW_IMAGE" >/dev/null 2>&1; then
    "$ENGINE" rmi "$FEDMEADOW_IMAGE" >/dev/null
  fi
  rm -rf "$FEDMEADOW_DIR"
}

case "${1:-}" in
  up | down) "$1" ;;
  *) fail "Usage: demo.sh up | down" ;;
esac
