"""These modules read graph files and contact traces. docs/topology-files.md lists the formats."""
