from p2p_recon.cli import main

raise SystemExit(main())
