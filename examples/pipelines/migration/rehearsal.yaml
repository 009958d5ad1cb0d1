find: real
migrate:
  files:
    kinds.py: |
      from pathlib import Path


      def extension(name):
          return Path(name).suffix
migrate[1]:
  - text: Done. # but it changed nothing, so `verify` sends it back
  - files:
      titles.py: |
        from pathlib import Path


        def title(name):
            return Path(name).name.capitalize()
test: real
