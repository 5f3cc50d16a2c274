"""What a finished run leaves: its record, its folder, its report and its classifiers."""
