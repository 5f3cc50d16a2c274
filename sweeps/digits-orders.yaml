# Each client meets the domains in an order of its own.
base: digits
axes:
  missions.order: [shuffled]
  evaluation.every_round: [15]
  method:
    pFedDIL: {}
    no server: {gossip.protocol: push-sum}
    FedAvg: {learner.name: fedavg}
    prototypes: {learner.name: domain-prototypes}
seeds: 3
