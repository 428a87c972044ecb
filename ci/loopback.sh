#!/usr/bin/env bash
# Runs a command in a network namespace that has loopback alone, where the system lets us make one.
set -euo pipefail
if unshare -n true 2>/dev/null; then
  up='import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))'
  exec unshare -n bash -c 'python3 -c "$0" && exec "$@"' "$up" "$@"
fi
exec "$@"
