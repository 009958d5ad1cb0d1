# yaml-language-server: $schema=../../../schema/loomfile.schema.json
description: Cursor designs, Claude builds, Codex reviews.

vars:
  task: {description: What to build}
  test: python3 -B -m unittest

stages:
  design:
    cli: cursor
    writes: []
    prompt: |
      Design this change: {{ vars.task }}

      Read the code first. Name the files to touch, the behaviour to add, the edge cases and the tests that
      will prove it. Prefer the smallest design that fits the code's conventions. Do not write the code.

  build:
    needs: design
    cli: claude
    prompt: |
      Implement the design below, with tests. The task is: {{ vars.task }}
      If you have to depart from the design, say where and why.
    verify: "{{ vars.test | shell }}"

  review:
    needs: [design, build]
    cli: codex
    writes: []
    prompt: |
      Review this change against its design. Report bugs, missed cases and untested behaviour, each with
      its file and line. Leave style alone. The verdict is `pass` if you would merge it as it is.

      {{ stages.build.diff }}
    outputs: {verdict: [pass, revise], findings: "list[string]"}
    require: outputs.verdict == 'pass'
