"""The backbone and its pretraining. Only this package uses torch."""
