"""Scheduling, and one module per stage kind."""
