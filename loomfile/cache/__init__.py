"""Keys and staleness, as pure functions."""
