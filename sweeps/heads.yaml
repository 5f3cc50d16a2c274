# Every head on the best backbone, peer to peer. The last three send more than the means.
base: mini-imagenet-best
axes:
  evaluation.every_round: [100]
  evaluation.points: [2]
  head: [nearest-mean, cosine, shared-covariance, scatter, class-variance, lda, ridge]
seeds: 5
