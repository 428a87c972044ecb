#!/usr/bin/env bash
# Runs a command with a /tmp of its own. verl names a socket there after a job id that every local Ray reuses.
set -euo pipefail
((EUID)) && namespaces=-rm || namespaces=-m
exec unshare $namespaces bash -c 'mount -t tmpfs none /tmp && exec "$@"' _ "$@"
