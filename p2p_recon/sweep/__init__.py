"""Many runs over axes and seeds."""
