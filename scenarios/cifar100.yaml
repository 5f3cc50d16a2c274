# Linear discriminant analysis by gossip, on all of CIFAR-100 over a frozen ResNet-18.
# The images are enlarged to 128 pixels. Embedding them takes about 20 minutes of one core, once.
data: {source: cifar100, base_classes: 0, image_size: 128}
backbone: {name: timm/resnet18.a1_in1k}
head: lda
clients: {count: 100}
missions: {mode: static, skew: dirichlet, alpha: 0.1}
topology: {generator: random_regular, d: 4}
gossip: {protocol: thrifty, codec: int8}
