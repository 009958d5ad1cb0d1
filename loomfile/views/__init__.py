"""Listeners of the journal's events, and tables."""
