# Runs a pipeline up to its approval `sign-off`, and goes on in a second job once a person has approved that job.
# First give the environment `loom-approval` required reviewers, under Settings > Environments: without them,
# GitHub lets the second job through at once. Replace OWNER/loom with the repository in which you keep loom.
name: Build with approval

on:
  workflow_dispatch:
    inputs:
      task:
        description: What to build
        required: true

permissions:
  contents: read

jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      status: ${{ steps.loom.outputs.status }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: npm install --global @anthropic-ai/claude-code
      - run: printf '%s' "$TASK" > "$RUNNER_TEMP/task.txt"
        env:
          TASK: ${{ inputs.task }}
      # The job's summary shows the question, the handoffs and the changes so far.
      # The action also sets up bubblewrap, socat and user namespaces, for Claude's sandbox.
      - uses: OWNER/loom@main
        id: loom
        with:
          vars: task=@${{ runner.temp }}/task.txt
          export: ${{ runner.temp }}/run.loom
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
      - uses: actions/upload-artifact@v4
        with:
          name: run
          path: ${{ runner.temp }}/run.loom

  build:
    needs: plan
    if: needs.plan.outputs.status == 'waiting'
    runs-on: ubuntu-latest
    environment: loom-approval
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.sha }}
          persist-credentials: false
      - run: npm install --global @anthropic-ai/claude-code
      - uses: actions/download-artifact@v5
        with:
          name: run
          path: ${{ runner.temp }}
      - uses: OWNER/loom@main
        id: loom
        with:
          import: ${{ runner.temp }}/run.loom
          approve: sign-off
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
      - if: steps.loom.outputs.status != 'succeeded'
        run: echo "The run is waiting again; see this job's summary." && exit 1
      - run: loom diff --from-base > "$RUNNER_TEMP/result.patch"
      - uses: actions/upload-artifact@v4
        with:
          name: patch
          path: ${{ runner.temp }}/result.patch
