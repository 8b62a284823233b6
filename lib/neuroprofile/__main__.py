from neuroprofile.cli import main

raise SystemExit(main())
