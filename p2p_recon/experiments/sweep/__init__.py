"""The batch runner: one scenario over axes and seeds. docs/sweeps.md is its guide."""
