"""SGD on any torch model, with the clients of a Host trained together."""
