"""What each command does, once `cli.py` has parsed it."""
