from turnwire_server.cli import main

main()
