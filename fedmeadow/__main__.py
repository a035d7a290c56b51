from fedmeadow.cli.main import main

main()
