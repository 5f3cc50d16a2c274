"""Hosts that run peers, the two clocks, and Ray (in the `ray_*` modules alone)."""
