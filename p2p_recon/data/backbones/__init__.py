"""These modules build, pretrain and run the backbone. No other part of `data` uses torch."""
