"""How well `predict` tells classes that a fleet has never seen from those that it has learnt.

python benchmarks/unknown.py FOLDER BACKBONE

The first 10 classes are base classes, the next 10 are learnt, and the rest are never seen.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import p2p_recon

folder, backbone = Path(sys.argv[1]), sys.argv[2]
data = {"source": folder, "base_classes": 10, "field_classes": 10, "test_share": 0.2}
scenario = p2p_recon.Scenario(data=data, backbone={"name": backbone}, runtime={"engine": "local"})
classes = sorted(folder.iterdir())
for head in ("nearest-mean", "lda"):
    result = p2p_recon.run(scenario.replace(head=head))
    seen = set(result.observations["example"])
    paths = [
        at for each in classes[10:] for at in each.iterdir() if f"{each.name}/{at.name}" not in seen
    ]
    answers, is_new = result.predict(paths), np.array([at.parent in classes[20:] for at in paths])
    unknown = np.array([answer.label is None for answer in answers])
    print(
        f"{head}: unknown are {unknown[~is_new].mean():.0%} of {(~is_new).sum()} new images "
        f"of learnt classes, and {unknown[is_new].mean():.0%} of {is_new.sum()} others; "
        f"AUROC {roc_auc_score(is_new, [answer.distance for answer in answers]):.3f}"
    )
