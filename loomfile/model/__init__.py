"""Statuses, results and errors: plain data that every other package shares."""
