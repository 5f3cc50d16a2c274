"""A run's summary, figures and report.html."""
