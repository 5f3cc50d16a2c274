# Accuracy against bytes: gradient methods and domain-matched prototypes, on one frozen backbone.
base: office31
axes:
  method:
    pFedDIL: {}
    FedAvg: {learner.name: fedavg}
    prototypes: {learner.name: domain-prototypes}
    prototypes by the star: {learner.name: domain-prototypes, gossip.protocol: central}
  gossip.codec: [float32, int8]
seeds: 3
