from gpu_check.command import main

raise SystemExit(main())
