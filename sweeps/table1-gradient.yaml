# The rows of Table 1 that take gradient steps, with the paper's settings, which need days on a GPU.
# Prototypes run beside them on the same network and images. docs/paper.md has a command for a CPU.
base: mini-imagenet-icarl
axes:
  method:
    Upper: {learner.name: upper}
    prototypes: {learner.name: prototypes, gossip.protocol: central}
    iCaRL: {learner.name: icarl}
    Lower: {learner.name: lower}
seeds: 5
