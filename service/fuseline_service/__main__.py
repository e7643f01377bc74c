from fuseline_service.cli import main

main()
