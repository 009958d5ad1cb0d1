"""Start, follow, take over and stop a process tree."""
