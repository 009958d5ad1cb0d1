"""Which recorded jobs can be reused: their keys, their states, and the lookup."""
