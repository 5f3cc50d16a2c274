# 36 clients hold USPS's digits from the start, each mostly of a few classes, and learn a classifier
# on a frozen ResNet-18. It needs $P2P_RECON_DATA/digits, and downloads the backbone once.
data: {source: digits, domains: [usps], image_size: 64}
backbone: {name: timm/resnet18.a1_in1k}
clients: {count: 36}
missions: {mode: static, skew: dirichlet, alpha: 0.1, every: 10min}
topology: {generator: random_regular, d: 4}
evaluation: {points: 5}
