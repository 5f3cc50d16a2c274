# pFedDIL on Office-31, over a frozen ResNet-18. It needs the `models` extra.
data: {source: office31, domains: [amazon, dslr, webcam]}
backbone: {name: timm/resnet18.a1_in1k}
learner: {name: pfeddil, lambda: 0.8, batch: 32, learning_rate: 0.1}
clients: {count: 10}
missions: {alpha: 1, active: 40%, rounds: 60}
network: {bandwidth: 100Mbit/s}
runtime: {engine: ray}
