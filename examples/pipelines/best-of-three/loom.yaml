# yaml-language-server: $schema=../../../schema/loomfile.schema.json
description: Three CLIs attempt one task, a judge compares those that pass, and the winner's diff is adopted.

vars:
  task: {description: What to build}
  test: python3 -B -m unittest

stages:
  attempt:
    for_each: [claude, codex, cursor]
    cli: "{{ item }}"
    merge: false # each attempt's changes stay its own
    allow_failure: true
    prompt: "Make this change, with tests, as simply as you can: {{ vars.task }}"
    verify: "{{ vars.test | shell }}"

  finalists:
    run: |
      {% if not stages.attempt.each | selectattr('ok') | list %}
      echo 'No attempt passed the tests.' >&2; exit 1
      {% endif %}
      echo {{ stages.attempt.each | selectattr('ok') | map(attribute='diff') | list }}
    schema: {type: array}

  judge:
    cli: claude
    writes: []
    prompt: |
      These attempts at one task all pass their tests. The task: {{ vars.task }}
      Pick the one to merge: correctness first, then the tests, then simplicity. Say what decided it.
      If you would merge none of them, the winner is 0.
      {% for diff in stages.finalists.outputs %}

      ## Attempt {{ loop.index }}
      {{ diff }}
      {% endfor %}
    outputs: {winner: integer}
    require: 1 <= outputs.winner <= stages.finalists.outputs | length

  adopt:
    run: |
      cd "$(git rev-parse --show-toplevel)"
      git apply --stat --apply {{ stages.finalists.outputs[stages.judge.outputs.winner - 1] | file }}
