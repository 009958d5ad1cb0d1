"""Where stages run and how their files travel. The only caller of git."""
