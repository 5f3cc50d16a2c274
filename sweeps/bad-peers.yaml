# The plain and the robust merge, with 4 of 20 clients faulty in each way. It needs no download.
base:
  data: {field_classes: 40}
  clients: {count: 20}
  missions: {classes: 5, examples: 2}
  evaluation: {points: 10}
axes:
  fault:
    none: {faults: []}
    wrong labels: {faults: [{kind: wrong_labels, clients: 20%}]}
    noisy vectors: {faults: [{kind: noisy_vectors, clients: 20%}]}
    inflated counts: {faults: [{kind: inflated_counts, clients: 20%}]}
    wrong and inflated:
      faults:
        - {kind: wrong_labels, clients: [0, 5, 10, 15]}
        - {kind: inflated_counts, clients: [0, 5, 10, 15]}
  gossip.merge: [mean, robust]
seeds: 5
