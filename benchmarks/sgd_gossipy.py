"""The gossip-learning workload in gossipy. Run it with the interpreter of `rivals.py`.

It has one tick per round, which is its quickest, and tests each model only at the end.
"""

import logging

import gossipy
import gossipy.simul
import networkx as nx
import sgd
import torch
from gossipy.core import AntiEntropyProtocol, StaticP2PNetwork
from gossipy.model import TorchModel
from gossipy.model.handler import TorchModelHandler
from gossipy.node import GossipNode
from stopwatch import stopwatch
from tables_gossipy import NoTestData, without_progress_bar


class Wrapped(TorchModel):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def init_weights(self):
        """Keep the workload's initial weights."""

    def forward(self, inputs):
        return self.model(inputs)


def simulate(name, work, rounds):
    inputs, labels = torch.from_numpy(work.inputs), torch.from_numpy(work.labels)
    inputs = inputs / 255 if inputs.dtype == torch.uint8 else inputs
    clients = range(len(work.graph))
    network = StaticP2PNetwork(len(clients), nx.to_numpy_array(work.graph, clients, dtype=bool))
    settings = {"lr": sgd.RATES[name], "weight_decay": sgd.WEIGHT_DECAY}
    nodes = {}
    for client in clients:
        # With no epochs, it takes one step on a random batch.
        handler = TorchModelHandler(
            Wrapped(work.model),
            torch.optim.SGD,
            settings,
            torch.nn.functional.cross_entropy,
            local_epochs=0,
            batch_size=sgd.BATCHES[name],
        )
        own = inputs[work.holders == client], labels[work.holders == client]
        nodes[client] = GossipNode(client, (own, None), 1, handler, network)
    simulator = gossipy.simul.GossipSimulator(nodes, NoTestData(), 1, AntiEntropyProtocol.PUSH)
    simulator.add_receiver(report := gossipy.simul.SimulationReport())
    simulator.init_nodes()
    simulator.start(rounds)
    inputs, labels = inputs[work.holders < 0], labels[work.holders < 0]
    with torch.no_grad():
        answers = [node.model_handler.model(inputs).argmax(dim=1) for node in nodes.values()]
    return report._sent_messages, float((torch.stack(answers) == labels).float().mean())


def main():
    options = sgd.options_of(__doc__)
    gossipy.set_seed(options.seed)
    gossipy.LOG.setLevel(logging.WARNING)
    gossipy.simul.track = without_progress_bar
    simulate(options.model, sgd.workload(options.model, 30, 0), 1)  # This makes the late imports.
    work = sgd.workload(options.model, options.clients, options.seed)
    with stopwatch() as facts:
        facts["messages"], facts["accuracy"] = simulate(options.model, work, sgd.ROUNDS)


if __name__ == "__main__":
    main()
