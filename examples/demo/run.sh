#!/usr/bin/env bash
# Takes a copy of this folder through loom.yaml with scripted agent replies, then deletes the copy.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
scratch=$(mktemp -d "${TMPDIR:-/tmp}/loom-demo.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/sample" "$scratch/bin"
cp "$here"/{.gitignore,loom.yaml,rehearsal.yaml,slug.py,test_slug.py} "$scratch/sample"
cd "$scratch/sample"

# Even if the rehearsal is edited to say `real`, no agent is reached.
for cli in claude codex; do
  printf '#!/bin/sh\necho "the demo calls no agent" >&2\nexit 1\n' >"$scratch/bin/$cli"
  chmod +x "$scratch/bin/$cli"
done
unset $(git rev-parse --local-env-vars)
export PATH="$scratch/bin:$PATH" XDG_CACHE_HOME="$scratch/cache"
export XDG_STATE_HOME="$scratch/state" XDG_CONFIG_HOME="$scratch/config" GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1
exec </dev/null 2>&1

# step TITLE EXPECTED_EXIT_CODE COMMAND...
step() {
  local code=0
  printf '\n== %s\n$ %s\n' "$1" "${*:3}"
  "${@:3}" || code=$?
  [ "$code" = "$2" ] || { echo "The demo failed: exit code $code, not $2."; exit 1; }
}

git -c init.defaultBranch=main init -q
git add -A
git -c user.name=Demo -c user.email=demo@example.com commit -qm 'Add slugify'

echo "This is a REHEARSAL: the agents' replies are scripted in examples/demo/rehearsal.yaml, and no model is called."
echo "The engine, the git worktrees, the approval and the test runs are real."
step "A sample repository has a failing test" 1 python3 -m unittest
step "Plan, and stop for approval" 3 loom up --rehearse rehearsal.yaml
step "Approve (the demo answers for you)" 0 loom approve sign-off
step "Build until the tests pass, test, and review" 0 loom up --rehearse rehearsal.yaml
step "The result, which has not touched the checkout" 0 loom diff

cat <<'END'

To run the same pipeline on your own claude and codex:
  pipx install "git+file://$PWD"
  cp -r examples/demo /tmp/loom-demo && cd /tmp/loom-demo && git init -q && loom up
END
