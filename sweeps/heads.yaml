# The heads that need no scatter matrix, on the best backbone, peer to peer. Only class-variance sends more bytes.
base: mini-imagenet-best
axes:
  evaluation.every_round: [100]
  evaluation.points: [2]
  head: [nearest-mean, cosine, shared-covariance, scatter, class-variance]
seeds: 5
