"""The same classes in several conditions: the sources, and who meets which when."""
