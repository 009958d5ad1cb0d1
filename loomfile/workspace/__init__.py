"""Where stages run and how their files are passed on. The only caller of git."""
