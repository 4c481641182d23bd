# shellcheck shell=bash
# How the demos speak and wait. It expects kubectl and on_node from the script that sources it.

chapter=0

narrate() {
  chapter=$((chapter + 1))
  printf '\n%d. %s\n' "$chapter" "$*"
}

indent() { sed 's/^/     /'; }

# show CMD...: print a command and what it answers.
show() {
  printf '   $ %s\n' "$*"
  "$@" </dev/null 2>&1 | indent
}

# show_on NODE CMD...
show_on() {
  printf '   %s$ %s\n' "$1" "${*:2}"
  on_node "$@" </dev/null 2>&1 | indent
}

# await TITLE CMD...: repeat CMD until it succeeds.
await() { progress "   $1" retry "${@:2}"; }

retry() {
  local deadline=$((SECONDS + 300))
  until "$@"; do
    ((SECONDS < deadline)) || { kubectl get events --all-namespaces --field-selector type=Warning && return 1; }
    sleep 0.5
  done
}

field() { kubectl get "$1" --output "jsonpath={$2}" </dev/null; }
