from lumen_etl.cli.main import main

main()
