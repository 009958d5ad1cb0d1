"""YAML documents whose values remember where they were written."""
