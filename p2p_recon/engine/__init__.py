"""The plan of a run, the event loop, the clocks, and Ray, which only the package `ray` imports."""
