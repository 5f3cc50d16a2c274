"""FedProto: each client trains a network of its own, and only prototypes travel."""
