"""Bounds, far above real use, that turn a runaway file or template into a message."""

MIB = 1024 * 1024

FILE_BYTES = 8 * MIB
YAML_DEPTH = 100
YAML_SIZE = 16 * MIB  # characters once aliases are expanded; each value counts for at least VALUE_SIZE
VALUE_SIZE = 16
GROUP_DEPTH = 20  # `stages` and `uses` together
INCLUDE_DEPTH = 20
INCLUDES = 1_000  # in one template, with those of the files that it includes
STAGES = 50_000
ITEMS = 100_000
TEMPLATE_OUTPUT = 64 * MIB  # characters
TEMPLATE_STEPS = 2_000_000  # iterations of {% for %}
TEMPLATE_VALUE_SIZE = 64  # what each value in a list or a map counts for, at least
TEMPLATE_SECONDS = 3  # of processor time
TEMPLATE_MEMORY = 512 * MIB
DIAGNOSTICS = 100
