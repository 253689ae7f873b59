from fishray.cli.main import main

main()
