- id: loom-validate
  name: loom validate
  description: Checks each changed loom pipeline file.
  entry: loom validate
  language: python
  files: (^|/|\.)loom\.ya?ml$
