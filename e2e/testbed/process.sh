# shellcheck shell=bash
# The testbed's own processes. Each is known by its ID and start time, so that a reused ID is never signalled.

identity() { awk '$3 != "Z" {print $1, $22}' "/proc/$1/stat" 2>/dev/null; }

pid_of() { cut -d' ' -f1 "$STATE/pid/$1"; }

alive() { [ -s "$STATE/pid/$1" ] && [ "$(identity "$(pid_of "$1")")" = "$(cat "$STATE/pid/$1")" ]; }

gone() { ! alive "$1"; }

spawn() {
  local name=$1
  shift
  (cd "$STATE" && exec setsid "$@") >>"$STATE/log/$name.log" 2>&1 </dev/null &
  identity $! >"$STATE/pid/$name"
  disown
}

stop() {
  alive "$1" || return 0
  kill -KILL "$(pid_of "$1")"
  await gone "$1"
}

await() {
  local deadline=$((SECONDS + 180)) output
  until output=$("$@" 2>&1); do
    [ $SECONDS -lt $deadline ] || die "timed out on '$*' (logs are in $STATE/log): $output"
    sleep 0.25
  done
}
