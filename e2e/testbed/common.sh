# shellcheck shell=bash
# What every script here shares: the tool cache, and how to fail.
TOOLS=${TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/quorate}
PATH=$TOOLS/base/bin:$TOOLS/rust/bin:$TOOLS/lint/bin:$PATH:/usr/sbin:/sbin
export TOOLS PATH

die() {
  echo "error: $*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }
