# Plan a change, approve the plan, build it and review it. Your files change only when you run `loom apply`.
vars:
  task: {description: What to build} # loom up --var task='…'
  test: ""

stages:
  plan:
    cli: claude
    writes: [] # read-only
    prompt: "Plan this change, naming the files to touch and the tests to add: {{ vars.task }}"

  sign-off:
    needs: plan
    approve: Build this plan?
    revise: plan # `loom reject -m …` sends it back

  build:
    needs: sign-off # which hands on the plan
    cli: claude
    prompt: "Implement the plan below, with tests. The task: {{ vars.task }}"
    verify: "{{ vars.test | shell }}" # a failure goes back to the agent

  review:
    needs: build
    cli: codex
    writes: []
    prompt: |
      Review this change for bugs and missed cases. The task: {{ vars.task }}

      {{ diff }}
    outputs: {verdict: [pass, revise], findings: "list[string]"}
