from specray.cli import main

main()
