# shellcheck shell=bash
# Shared by the project's scripts, which source it. Runs on macOS's bash 3.2.

# shellcheck disable=SC2034 # for the scripts that source this file
repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/localpath-csi
kind_version=0.33.0
kubernetes_version=${LAB_KUBERNETES:-1.34.3}
kubernetes=$cache/kubernetes/$kubernetes_version
PATH=$kubernetes/bin:$cache/bin:$PATH

have() { command -v "$1" >/dev/null; }
say() { printf '%s\n' "$*" >&2; }

die() {
  say "${0##*/}: $*"
  exit 1
}

# The driver's image, and so its version, as the chart has written it into the manifest.
driver_image() { awk '/image: .*\/localpath-csi:/ {gsub(/"/, ""); print $NF; exit}' "$repo/deploy/install.yaml"; }

# The release that tests/lab/tools/kubernetes builds.
newest_kubernetes() { sed -n 's|.*k8s.io/kubernetes v\([0-9.]*\).*|\1|p' "$repo/tests/lab/tools/kubernetes/go.mod"; }

# The mirror that serves this machine's own release of Debian.
debian_mirror() {
  local release
  release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
  # shellcheck disable=SC2016 # apt's variable
  apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $release" 'Component: main' | sed -n 1p | grep . ||
    die "apt has no source for Debian $release"
}

# The comment at the top of a script is its manual.
usage() {
  sed -n '1d; /^#/!q; s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

# progress TITLE CMD...: run CMD, showing how long it has taken, and its output only if it fails.
progress() {
  local title=$1 start=$SECONDS shown=$SECONDS status=0
  shift
  step_log=$(mktemp)
  # In a process group of its own, so that all of it can be stopped at once.
  set -m
  ("$@") </dev/null >"$step_log" 2>&1 &
  step_pid=$!
  set +m
  [[ -t 2 ]] || say "$title ..."
  while kill -0 "$step_pid" 2>/dev/null; do
    if [[ -t 2 ]]; then
      printf '\r%s ... %ds' "$title" $((SECONDS - start)) >&2
    elif ((SECONDS - shown >= 30)); then
      shown=$SECONDS
      say "  still working, $((SECONDS - start))s"
    fi
    sleep 0.2
  done
  wait "$step_pid" || status=$?
  step_pid=""
  [[ ! -t 2 ]] || say ""
  [[ $status == 0 ]] || { tail -n 40 "$step_log" >&2 && say "Failed: $title"; }
  rm -f "$step_log"
  return "$status"
}

# once NAME VERSION TITLE CMD...: run CMD unless it has already succeeded for this VERSION.
once() {
  local stamp=$cache/stamps/$1 version=$2 title=$3
  shift 3
  [[ $(cat "$stamp" 2>/dev/null) != "$version" ]] || return 0
  progress "$title" "$@"
  echo "$version" >"$stamp"
}

# A script redefines this to clean up. It runs however the script ends, and Ctrl-C cannot cut it short.
on_exit() { :; }

finish() {
  local status=$?
  trap '' INT TERM HUP PIPE
  set +e
  if [[ -n $step_pid ]]; then
    say ""
    kill -TERM -- "-$step_pid" 2>/dev/null
    wait "$step_pid" 2>/dev/null
    rm -f "$step_log"
  fi
  on_exit
  exit "$status"
}

step_pid=""
trap finish EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM
