# pFedDIL's table on the digits. Each method's own rate and strength were tuned on them.
base: digits
axes:
  method:
    Disjoint: {learner.name: disjoint}
    pFedDIL: {}
    no server: {gossip.protocol: push-sum}
    no shared layers: {learner.name: pfeddil-no-shared-layers}
    no correlation: {learner.name: pfeddil-no-correlation}
    no migration: {learner.name: pfeddil-no-migration}
    strength 1: {learner.strength: 1}
    FedCIL: {learner.name: fedcil}
    DANN: {learner.name: dann}
    FedProx: {learner.name: fedprox}
    FedAvg: {learner.name: fedavg}
    Sharing: {learner.name: sharing}
    Source-Only: {learner.name: source-only}
    prototypes: {learner.name: domain-prototypes}
seeds: 3
