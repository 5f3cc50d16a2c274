"""Each method by its `learner.name`."""

from p2p_recon.gradient.domains.ablations import NoCorrelation, NoMigration, NoSharedLayers
from p2p_recon.gradient.domains.dann import Dann
from p2p_recon.gradient.domains.disjoint import Disjoint
from p2p_recon.gradient.domains.fedavg import FedAvg
from p2p_recon.gradient.domains.fedcil import FedCil
from p2p_recon.gradient.domains.fedprox import FedProx
from p2p_recon.gradient.domains.pfeddil import PFedDil
from p2p_recon.gradient.domains.sharing import Sharing
from p2p_recon.gradient.domains.source_only import SourceOnly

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
