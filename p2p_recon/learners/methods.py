"""Each method by its `learner.name`."""

from p2p_recon.learners.adversarial import Dann, FedCil
from p2p_recon.learners.fedavg import Disjoint, FedAvg, FedProx, Sharing, SourceOnly
from p2p_recon.learners.pfeddil import NoCorrelation, NoMigration, NoSharedLayers, PFedDil

BY_NAME: dict[str, type[FedAvg]] = {
    "pfeddil": PFedDil,
    "pfeddil-no-shared-layers": NoSharedLayers,
    "pfeddil-no-correlation": NoCorrelation,
    "pfeddil-no-migration": NoMigration,
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "fedcil": FedCil,
    "dann": Dann,
    "source-only": SourceOnly,
    "sharing": Sharing,
    "disjoint": Disjoint,
}
