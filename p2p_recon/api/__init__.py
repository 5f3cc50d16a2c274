"""The Python API, whose names `p2p_recon` itself exports. docs/python.md is its guide."""
