"""The web page: one file for `loom report --html`, and live for `loom ui`."""
