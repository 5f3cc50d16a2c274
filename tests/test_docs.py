import ast
import re
import runpy

import pytest
from helpers import CHECKOUT

from p2p_recon.data.sources import load_dataset
from p2p_recon.plan import plan_graph
from p2p_recon.scenario.loading import load_scenario
from p2p_recon.scenario.topology import GENERATOR_DEFAULTS

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def test_the_table_of_keys_matches_the_schema():
    script = runpy.run_path(str(CHECKOUT / "docs/update_keys.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["updated_page"]()


def test_every_generator_is_documented():
    page = (CHECKOUT / "docs/topologies.md").read_text(encoding="utf-8")
    assert [name for name in GENERATOR_DEFAULTS if f"`{name}`" not in page] == []


def test_the_examples_load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for program in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(program, {})
    examples = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    assert examples
    for example in examples:
        (tmp_path / "mine.yaml").write_text(example)
        scenario, graph = plan_graph(load_scenario(tmp_path / "mine.yaml")[0])
        assert len(graph) == scenario.clients.count
        if scenario.data.source.endswith(".npz"):
            assert load_dataset(scenario.data).field_classes


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize(("library", "home"), [("torch", "embedding/*"), ("ray", "engine/ray_*")])
def test_heavy_libraries_stay_where_the_architecture_says(library, home):
    users = set()
    for path in CHECKOUT.glob("p2p_recon/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None) or node.names[0].name
                users |= {path} if module.split(".")[0] == library else set()
    assert users
    assert [path for path in users if not path.match(home)] == []
