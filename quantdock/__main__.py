from quantdock.cli import main

main()
