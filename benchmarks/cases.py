"""What `suite.py` runs, and how its tables read."""

from typing import NamedTuple


class Case(NamedTuple):
    title: str
    command: str
    is_rival: bool = False
    is_long: bool = False


THRIFTY = "settling.py --protocol thrifty --clients"
TABLES = {
    "bare": Case("No simulator: a loop that packs and merges", "tables_bare.py"),
    "simpy": Case("SimPy", "tables_simpy.py", is_rival=True),
    "ours": Case("p2p-recon", "tables_ours.py"),
    "gossipy-1": Case("gossipy, one tick per round", "tables_gossipy.py --ticks 1", is_rival=True),
    "gossipy-100": Case("gossipy, 100 ticks", "tables_gossipy.py --ticks 100", is_rival=True),
}
LEDGER_10K = "settling.py --clients 10000"
SETTLING = {
    "ledger-1k": Case("`ledger`, 1,000", "settling.py"),
    "ledger-traced": Case("… with a trace", "settling.py --trace"),
    "hostile-1k": Case("… with 30% reshares and 10% loss", "settling.py --hostile"),
    "ledger-10k": Case("`ledger`, 10,000", LEDGER_10K, is_long=True),
    "one-actor": Case("… on one actor", f"{LEDGER_10K} --actors 1", is_long=True),
    "two-actors": Case("… on two actors", f"{LEDGER_10K} --actors 2", is_long=True),
    "thrifty-1k": Case("`thrifty`, 1,000", f"{THRIFTY} 1000"),
    "thrifty-traced": Case("… with a trace", f"{THRIFTY} 1000 --trace"),
    "headers-1k": Case("… with 28-byte headers", f"{THRIFTY} 1000 --header 28"),
}
LARGEST = {
    "thrifty-10k": Case("`thrifty`, 10,000", f"{THRIFTY} 10000", is_long=True),
    "thrifty-100k": Case(
        "`thrifty`, 100,000, two actors", f"{THRIFTY} 100000 --actors 2", is_long=True
    ),
}
EMBEDDING = {
    f"{way}-{size}": Case(f"{title}, {size} × {size}", f"embedding.py --way {way} --size {size}")
    for size in (28, 84)
    for way, title in (("plain", "A plain torch loop"), ("ours", "p2p-recon"))
}
PAPER = {"paper": Case("35 rounds through the aggregator", "paper.py")}
SGD = {
    f"{model}-{simulator}": Case(
        f"{title}, {name}", f"sgd_{simulator}.py {model}", is_rival=simulator == "gossipy"
    )
    for model, title in (
        ("linear", "Spambase, logistic regression"),
        ("mlp", "Spambase, 57-32-2"),
        ("cnn", "MNIST, small CNN"),
    )
    for simulator, name in (("gossipy", "gossipy"), ("ours", "p2p-recon"))
} | {
    "mlp-10k": Case(
        "57-32-2 on 10,000 clients, p2p-recon", "sgd_ours.py mlp --clients 10000", is_long=True
    )
}
GROUPS = {
    "tables": TABLES,
    "settling": SETTLING,
    "largest": LARGEST,
    "paper": PAPER,
    "embedding": EMBEDDING,
    "sgd": SGD,
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}

_COMMON = {
    "Runs": lambda facts: facts["runs"],
    "CPU, s": lambda facts: f"{facts['cpu_s']:,.1f}",
    "Wall, s": lambda facts: f"{facts['wall_s']:,.1f}",
    "Peak, MB": lambda facts: f"{facts['memory'] / 1e6:,.0f}",
}


def tables(results):
    def table(heading, cases, columns):
        columns = _COMMON | columns
        rows = [[heading, *columns]]
        for name, case in cases.items():
            rows.append([case.title, *(str(cell(results[name])) for cell in columns.values())])
        lines = [f"| {' | '.join(row)} |" for row in rows]
        return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])

    def rate(key):
        return lambda facts: f"{facts[key] / facts['cpu_s']:,.0f}"

    largest = results.keys() & {"ledger-10k", "one-actor", "two-actors"}
    if len({results[name]["fingerprint"] for name in largest}) > 1:
        raise SystemExit("the runs of 10,000 clients differ in their fingerprints")
    evaluating = {"Evaluating, s": lambda facts: f"{facts['evaluate_s']:,.1f}"}
    settling = {
        "Simulating, s": lambda facts: f"{facts['simulate_s']:,.1f}",
        **evaluating,
        "Messages": lambda facts: f"{facts['messages']:,.0f}",
    }
    messages = {"Messages per CPU second": rate("messages")}
    layouts = {
        "tables": ("Simulator", messages),
        "settling": ("Protocol and clients", settling),
        "largest": ("Protocol and clients", settling),
        "paper": ("From embeddings", evaluating),
        "embedding": ("conv4, one thread", {"Images per CPU second": rate("images")}),
        "sgd": ("Model and simulator", messages | {"Accuracy": lambda at: f"{at['accuracy']:.1%}"}),
    }
    return {
        name: table(heading, GROUPS[name], columns)
        for name, (heading, columns) in layouts.items()
        if GROUPS[name].keys() <= results.keys()
    }
