"""One module per agent CLI: settings in, argv out; output lines in, a reply out."""
