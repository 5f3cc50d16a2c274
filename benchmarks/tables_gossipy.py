"""The tables workload in gossipy. Run it with the interpreter of `rivals.py`.

gossipy serialises nothing: a message is a deep copy of the sender's model handler.
"""

import logging

import gossipy
import gossipy.simul
import numpy as np
import tables
from gossipy.core import AntiEntropyProtocol, ConstantDelay, CreateModelMode, StaticP2PNetwork
from gossipy.model.handler import ModelHandler
from gossipy.node import GossipNode
from stopwatch import stopwatch


class TableHandler(ModelHandler):
    def __init__(self, address):
        super().__init__(CreateModelMode.MERGE_UPDATE)
        self.address = address

    def init(self):
        self.model = tables.first_table(self.address)

    def _merge(self, other):
        self.model = tables.merge(self.model, other.model)
        self.n_updates += 1  # gossipy tells a node's messages apart by this.

    def _update(self, data):
        """There is no local training."""

    def evaluate(self, data):
        raise NotImplementedError


class NoTestData:
    """All that the simulator asks of its data dispatcher."""

    def has_test(self):
        return False


def without_progress_bar(ticks, description):
    yield from ticks


def main():
    parser = tables.argument_parser(__doc__)
    parser.add_argument("--ticks", type=int, default=100, help="in a round")
    options = parser.parse_args()
    adjacency = np.zeros((options.nodes, options.nodes), bool)
    for address, neighbours in enumerate(tables.regular_graph(options.nodes)):
        adjacency[address, neighbours] = True
    gossipy.set_seed(0)
    gossipy.LOG.setLevel(logging.WARNING)
    gossipy.simul.track = without_progress_bar  # It has no switch for this.
    with stopwatch() as facts:
        network = StaticP2PNetwork(options.nodes, adjacency)
        nodes = {
            address: GossipNode(
                address, (None, None), options.ticks, TableHandler(address), network
            )
            for address in range(options.nodes)
        }
        latency = ConstantDelay(round(options.ticks * tables.LATENCY_S / tables.ROUND_S))
        simulator = gossipy.simul.GossipSimulator(
            nodes, NoTestData(), options.ticks, AntiEntropyProtocol.PUSH, delay=latency
        )
        simulator.init_nodes()
        simulator.start(options.rounds)
        facts["messages"] = sum(node.model_handler.n_updates for node in nodes.values())
    means = [node.model_handler.model.means for node in nodes.values()]
    tables.check(means, facts["messages"], options.nodes, options.rounds)


if __name__ == "__main__":
    main()
