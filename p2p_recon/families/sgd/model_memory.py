"""How much memory the models of a run of gossip SGD take."""

from p2p_recon.families.sgd.training.network import Network

_MODELS_A_CLIENT = 6
"""These are its weights before and after a training, a codec's memory, and its messages."""
_SAVED_A_CLIENT = 2
"""Equal models compress to one, which leaves a checkpoint with about this many for each client."""
_CHECKPOINTS_AT_ONCE = 3
"""A checkpoint is held as snapshots, and twice more while it is written."""


def memory_of_models(
    network: Network, clients: int, *, copies: int, references: int, has_checkpoints: bool
) -> int:
    """Estimate the peak bytes. The clients hold `copies` of their neighbours' models in all."""
    model, optimiser = network.initial.nbytes, network.optimiser_bytes
    saved = _SAVED_A_CLIENT * model + optimiser
    size = clients * (_MODELS_A_CLIENT * model + optimiser) + copies * model + references * saved
    size += 4 * network.activations * min(network.batch, round(clients * network.even_share))
    if has_checkpoints:
        size += _CHECKPOINTS_AT_ONCE * clients * saved
    return size
