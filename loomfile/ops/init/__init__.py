"""`loom init`: a first pipeline, fitted to the repository."""
