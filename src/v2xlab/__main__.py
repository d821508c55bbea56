from v2xlab.cli.main import main

main()
