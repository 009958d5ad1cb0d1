"""A module for each kind of stage, and what agents need: calls, prompts and checks."""
