# yaml-language-server: $schema=../../schema/loomfile.schema.json
description: Claude plans, you approve, Codex builds, the tests run, and Claude reviews.

vars:
  task: Make the failing test in test_slug.py pass.

stages:
  plan:
    cli: claude
    writes: []
    prompt: |
      Plan this change in a few lines, without making it: {{ vars.task }}

  sign-off:
    needs: plan
    approve: Build this plan?
    revise: plan

  build:
    needs: sign-off
    cli: codex
    writes: [slug.py]
    prompt: Implement the plan.
    verify: python3 -m unittest

  test:
    needs: build
    run: python3 -m unittest -v 2>&1

  review:
    needs: [plan, test]
    cli: claude
    writes: []
    prompt: |
      Review this change against its plan. The verdict is `pass` if you would merge it as it is.

      {{ diff }}
    outputs: {verdict: [pass, revise]}
    require: outputs.verdict == 'pass'
    handoff: "Review: {{ outputs.verdict }}. {{ text }}"
