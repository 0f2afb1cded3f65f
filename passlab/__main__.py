from passlab.cli import main

raise SystemExit(main())
