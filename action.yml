name: loom
description: Run a loom pipeline of coding agents. A run that waits for a person is an output, not a failure.

inputs:
  file:
    description: The pipeline file. By default, loom.yaml.
  vars:
    description: NAME=VALUE or NAME=@FILE, one a line.
  args:
    description: Further arguments of `loom up`, such as stage names or --apply, split at white space.
  import:
    description: An archive from an earlier job, to go on from.
  approve:
    description: Waiting approvals to say yes to, as STAGE or STAGE=CHOICE, one a line.
  export:
    description: Where to write the run's archive, however the run ends.
  install:
    description: Whether to install loom. With "false", the one on PATH is used.
    default: "true"
  sandbox:
    description: >-
      Whether to install bubblewrap and socat and allow user namespaces, where the agents' sandboxes need that.
      A self-hosted runner is never changed.
    default: "true"

outputs:
  status:
    description: succeeded, waiting, failed, cancelled, or pending if stages were left out.
    value: ${{ steps.up.outputs.status }}
  run:
    description: The run's id.
    value: ${{ steps.up.outputs.run }}
  waiting:
    description: The approvals that are waiting, as a JSON list.
    value: ${{ steps.up.outputs.waiting }}
  changed:
    description: Whether the run changed files, "true" or "false".
    value: ${{ steps.up.outputs.changed }}
  handoff:
    description: The final stages' handoffs, after a success. An agent wrote them; pass them on only through `env`.
    value: ${{ steps.up.outputs.handoff }}
  outputs:
    description: Each stage's typed outputs, as a JSON map by stage.
    value: ${{ steps.up.outputs.outputs }}

runs:
  using: composite
  steps:
    - name: Install loom
      if: inputs.install == 'true'
      shell: bash
      run: |
        home=$RUNNER_TEMP/loom
        if [[ ! -x $home/bin/loom ]]; then
          python3 -m venv "$home/venv"
          "$home/venv/bin/pip" install --quiet --disable-pip-version-check "$GITHUB_ACTION_PATH"
          # Only loom goes on PATH: stages keep the job's own python.
          mkdir -p "$home/bin"
          ln -s "$home/venv/bin/loom" "$home/bin/loom"
        fi
        echo "$home/bin" >> "$GITHUB_PATH"

    - name: Set up sandboxes
      if: inputs.sandbox == 'true'
      shell: bash
      run: |
        [[ ${RUNNER_OS:-} == Linux && ${RUNNER_ENVIRONMENT:-} != self-hosted ]] || exit 0
        as_root() { if ((EUID)); then sudo -n "$@"; else "$@"; fi; }
        # The same two levels as under loom's guard. Some AppArmor profiles permit only one.
        starts() { bwrap --dev-bind / / bwrap --unshare-user --unshare-net --ro-bind / / true; }

        if ! command -v bwrap >/dev/null || ! command -v socat >/dev/null; then
          as_root apt-get update -qq && as_root apt-get install -y -qq --no-install-recommends bubblewrap socat || :
        fi
        if ! starts 2>/dev/null; then
          # A kernel has one of these or neither.
          as_root sysctl -e -w kernel.unprivileged_userns_clone=1 kernel.apparmor_restrict_unprivileged_userns=0 || :
        fi
        starts || echo "::warning::Sandboxes cannot start on this runner. A stage that needs one will fail, and say what to do."

    - name: Import and approve
      shell: bash
      env:
        FILE: ${{ inputs.file }}
        ARCHIVE: ${{ inputs.import }}
        APPROVE: ${{ inputs.approve }}
      run: |
        loom=(loom ${FILE:+-f "$FILE"})
        if [[ $ARCHIVE ]]; then "${loom[@]}" import "$ARCHIVE"; fi
        while read -r answer; do
          if [[ $answer == *=* ]]; then
            "${loom[@]}" approve "${answer%%=*}" --choice "${answer#*=}"
          elif [[ $answer ]]; then
            "${loom[@]}" approve "$answer"
          fi
        done <<< "$APPROVE"

    - name: loom up
      id: up
      shell: bash
      env:
        LOOM_ACTION_FILE: ${{ inputs.file }}
        LOOM_ACTION_VARS: ${{ inputs.vars }}
        LOOM_ACTION_ARGS: ${{ inputs.args }}
      run: |
        set -f
        loom_up=(loom ${LOOM_ACTION_FILE:+-f "$LOOM_ACTION_FILE"} up $LOOM_ACTION_ARGS)
        while read -r loom_var; do
          if [[ $loom_var ]]; then loom_up+=(--var "$loom_var"); fi
        done <<< "$LOOM_ACTION_VARS"

        # The runner signals this shell alone, and `exec` would make waiting a failure, so signals are passed on.
        # Without -m, bash would start loom with SIGINT ignored.
        trap 'kill -TERM $! 2>/dev/null || :' INT TERM
        set -m
        "${loom_up[@]}" </dev/null &
        set +m
        while kill -0 $! 2>/dev/null; do wait $! || :; done
        wait $! || { code=$?; [[ $code == 3 ]] || exit $code; }

    - name: Export
      if: always() && inputs.export != '' && steps.up.outputs.run != ''
      shell: bash
      env:
        FILE: ${{ inputs.file }}
        ARCHIVE: ${{ inputs.export }}
        RUN: ${{ steps.up.outputs.run }}
      run: |
        mkdir -p "$(dirname "$ARCHIVE")"
        loom ${FILE:+-f "$FILE"} export "$ARCHIVE" --run "$RUN"
