"""The built-in heads. docs/learners.md defines each."""
