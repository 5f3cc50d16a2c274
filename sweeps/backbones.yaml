# The four backbones of Federated Reconnaissance, on its benchmark.
base: mini-imagenet
axes:
  evaluation.every_round: [100]
  architecture:
    conv4: {}
    conv4, pooled: {backbone.pooled: true}
    conv4, 32 channels: {backbone.last_channels: 32}
    ResNet-18: {backbone.name: resnet18}
seeds: 5
