# The learner, averaged by an aggregator: p2p-recon run examples/softmax.yaml
learner:
  name: own_learner:Softmax
  options: {steps: 10}
runtime: {engine: local}
