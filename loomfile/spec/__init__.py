"""The pipeline file: YAML with positions, models, templates and graph checks."""
