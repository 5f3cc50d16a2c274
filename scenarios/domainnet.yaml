# pFedDIL on DomainNet, over a frozen ResNet-18. It needs the `models` extra.
# NOT RUN on the real set: only on a small folder in its layout.
data:
  source: domainnet
  domains: [clipart, infograph, painting, quickdraw, real, sketch]
backbone: {name: timm/resnet18.a1_in1k}
learner: {name: pfeddil, lambda: 0.8, learning_rate: 0.1}
clients: {count: 10}
missions: {alpha: 1, active: 40%, rounds: 60}
network: {bandwidth: 100Mbit/s}
evaluation: {every_round: 20, sample: 3}
runtime: {engine: ray}
