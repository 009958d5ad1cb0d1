"""What loom keeps on disk: journals, recorded jobs and the lock file."""
