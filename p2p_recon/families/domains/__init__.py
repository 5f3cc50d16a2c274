"""pFedDIL and its baselines, which meet one domain after another."""
