"""The tables workload as a plain SimPy model. Run it with the interpreter of `rivals.py`."""

import random

import simpy
import tables
from stopwatch import stopwatch


class Node:
    def __init__(self, env, address, neighbours, network):
        self.env, self.neighbours, self.network = env, neighbours, network
        self.table, self.merges = tables.first_table(address), 0

    def gossip(self, rounds):
        yield self.env.timeout(random.random() * tables.ROUND_S)
        for _ in range(rounds):
            receiver = self.network[random.choice(self.neighbours)]
            # One event a message: a process and a Store for each would take four.
            arrival = self.env.timeout(tables.LATENCY_S, tables.pack(self.table))
            arrival.callbacks.append(receiver.receive)
            yield self.env.timeout(tables.ROUND_S)

    def receive(self, arrival):
        self.table = tables.merge(self.table, tables.unpack(arrival.value))
        self.merges += 1


def main():
    options = tables.argument_parser(__doc__).parse_args()
    graph = tables.regular_graph(options.nodes)
    random.seed(0)
    with stopwatch() as facts:
        env, network = simpy.Environment(), []
        for address, neighbours in enumerate(graph):
            network.append(Node(env, address, neighbours, network))
            env.process(network[-1].gossip(options.rounds))
        env.run()
        facts["messages"] = sum(node.merges for node in network)
    means = [node.table.means for node in network]
    tables.check(means, facts["messages"], options.nodes, options.rounds)


if __name__ == "__main__":
    main()
