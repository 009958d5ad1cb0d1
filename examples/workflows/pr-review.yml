# Reviews each pull request with examples/pipelines/pr-review/loom.yaml, copied to the top of your repository,
# and posts the report as a comment. The job `review` fails if the review requests changes.
# Replace OWNER/loom with the repository in which you keep loom.
name: Review

on: pull_request

permissions:
  contents: read

concurrency:
  group: review-${{ github.ref }}
  cancel-in-progress: true

jobs:
  review:
    # A fork's pull request gets no secrets, and its pipeline file is not yours to trust.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    timeout-minutes: 30
    outputs:
      upload: ${{ steps.upload.outcome }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the pipeline compares with the base branch
          persist-credentials: false
      - run: npm install --global @anthropic-ai/claude-code @openai/codex
      # The action also sets up bubblewrap, socat and user namespaces, without which Codex could run no command.
      - uses: OWNER/loom@main
        id: loom
        with:
          vars: base=origin/${{ github.base_ref }}
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          CODEX_API_KEY: ${{ secrets.OPENAI_API_KEY }}
      # A run that failed has a report too.
      - if: ${{ !cancelled() && steps.loom.outputs.run != '' }}
        id: report
        run: loom report > "$RUNNER_TEMP/review.md"
      - if: ${{ !cancelled() && steps.report.outcome == 'success' }}
        id: upload
        uses: actions/upload-artifact@v4
        with:
          name: review
          path: ${{ runner.temp }}/review.md

  # A job of its own, so that no agent runs beside a token that can write.
  comment:
    needs: review
    if: ${{ !cancelled() && needs.review.outputs.upload == 'success' }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: review
      # A comment holds 65,536 characters.
      - run: |
          if (( $(wc -c < review.md) > 65000 )); then
            echo "The review is too long for a comment: see $GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID" > review.md
          fi
          gh pr comment "$PULL_REQUEST" --body-file review.md
        env:
          GH_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ github.event.pull_request.html_url }}
