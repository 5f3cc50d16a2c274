"""A run's summary in words, its plots, and the page that holds both."""
