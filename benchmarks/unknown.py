"""How often `predict` says unknown, of classes that a fleet has learnt and of others.

python benchmarks/unknown.py FOLDER BACKBONE

The first 10 classes are base classes, the next 10 are learnt, and the rest are never seen.
"""

import sys
from pathlib import Path

import numpy as np

import p2p_recon

folder, backbone = Path(sys.argv[1]), sys.argv[2]
data = {"source": folder, "base_classes": 10, "field_classes": 10, "test_share": 0.2}
scenario = p2p_recon.Scenario(data=data, backbone={"name": backbone}, runtime={"engine": "local"})
result = p2p_recon.run(scenario)
seen, classes = set(result.observations["example"]), sorted(folder.iterdir())
for title, group in (("learnt", classes[10:20]), ("never seen", classes[20:])):
    paths = [at for each in group for at in each.iterdir() if f"{each.name}/{at.name}" not in seen]
    for share in (0.05, 0.2):
        answers = result.predict(paths, unknown=share)
        unknown = np.mean([answer.label is None for answer in answers])
        print(f"--unknown {share:.0%}: {unknown:.0%} of {len(paths)} new images of classes {title}")
