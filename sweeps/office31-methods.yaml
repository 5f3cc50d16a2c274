# pFedDIL's table on Office-31. Rates and strengths are from benchmarks/tuning.
base: office31
axes:
  method:
    Disjoint: {learner.name: disjoint}
    pFedDIL: {}
    no server: {gossip.protocol: push-sum}
    no shared layers: {learner.name: pfeddil-no-shared-layers}
    no correlation: {learner.name: pfeddil-no-correlation}
    no migration: {learner.name: pfeddil-no-migration}
    strength 1: {learner.strength: 1}
    FedCIL: {learner: {name: fedcil, strength: 0.1}}
    DANN: {learner: {name: dann, strength: 1}}
    FedProx: {learner.name: fedprox}
    FedAvg: {learner.name: fedavg}
    Sharing: {learner.name: sharing}
    Source-Only: {learner: {name: source-only, learning_rate: 0.03}}
    prototypes: {learner.name: domain-prototypes}
seeds: 3
