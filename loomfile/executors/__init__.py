"""Where a stage's processes run: its files, setup, services and process tree on one machine."""
