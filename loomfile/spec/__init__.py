"""The pipeline file: its models, the checks of its names and graph, and loading it."""
