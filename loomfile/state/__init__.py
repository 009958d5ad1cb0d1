"""What loom keeps on disk: journals, recorded work and the lock file."""
