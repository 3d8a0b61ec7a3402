from mep_cli.cli.main import main

main()
