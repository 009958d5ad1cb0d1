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

  change:
    needs: sign-off # which hands on the plan
    until: stages.review.outputs.verdict == 'pass'
    rounds: 3 # then the run fails, if the reviewer still objects
    stages:
      build:
        cli: claude
        prompt: |
          {% if round == 1 %}
          Implement the plan below, with tests. The task: {{ vars.task }}
          {% else %}
          The plan below has been implemented. The task: {{ vars.task }}
          Repair what its review found:

          {{ previous.review.handoff }}
          {% endif %}
        verify: "{{ vars.test | shell }}" # a failure goes back to the agent

      review:
        needs: build
        cli: codex
        writes: []
        prompt: |
          Review this change for bugs and missed cases. The task: {{ vars.task }}
          The verdict is `pass` if you would merge it as it is. If not, give findings that say what to repair.

          {{ diff }}
        outputs: {verdict: [pass, revise], findings: "list[string]"}
