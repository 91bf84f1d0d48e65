from convplan.cli import main

raise SystemExit(main())
