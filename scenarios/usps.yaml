# 36 clients hold USPS's digits from the start, each mostly of a few classes, and learn a classifier
# on a frozen ResNet-18. It needs $P2P_RECON_DATA/digits, and downloads the backbone once.
# The published figure was measured on uncropped images, which only a stored run can still ask for.
began_with: "0.3"
data: {source: digits, domains: [usps], image_size: 64}
backbone: {name: timm/resnet18.a1_in1k, preprocessing: square}
clients: {count: 36}
missions: {mode: static, skew: dirichlet, alpha: 0.1, every: 10min}
topology: {generator: random_regular, d: 4}
gossip: {every: auto}
evaluation: {points: 5}
