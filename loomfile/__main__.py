from loomfile.cli import main

main()
