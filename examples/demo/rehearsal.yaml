# Scripted replies in place of the agents'. The approval, the checks and the tests are real.
plan: In slug.py, keep only the runs of letters and digits, and join them with hyphens.
sign-off: real
build:
  - text: Done. # but the test still fails, so `verify` sends it back
    files:
      slug.py: |
        import re


        def slugify(title):
            return re.sub(r"\W+", "-", title.lower())
  - text: The first attempt left a hyphen at the end. The words are now joined instead.
    files:
      slug.py: |
        import re


        def slugify(title):
            return "-".join(re.findall(r"[^\W_]+", title.lower()))
test: real
review:
  text: It follows the plan, and both tests pass.
  outputs: {verdict: pass}
