from editledger.cli import main

main()
