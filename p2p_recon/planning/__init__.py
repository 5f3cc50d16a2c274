"""What is decided or made before a run starts."""
