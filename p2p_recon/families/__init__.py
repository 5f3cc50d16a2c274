"""The families of methods, and the one contract that they keep."""
