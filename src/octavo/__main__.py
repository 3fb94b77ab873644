from octavo.server.cli import main

main()
