"""The family that a run belongs to."""

import pkgutil

from p2p_recon.core.registry import FAMILIES
from p2p_recon.families.family import Family
from p2p_recon.migrations.earlier_defaults import EARLIER
from p2p_recon.migrations.earlier_runs import as_earlier
from p2p_recon.scenario.plugins import Plugins
from p2p_recon.scenario.schema import Scenario


def family_of(scenario: Scenario, plugins: Plugins) -> Family:
    path = next(path for words, path in FAMILIES.items() if all(map(plugins.give, words)))
    kind: type[Family] = pkgutil.resolve_name(f"p2p_recon.{path}")
    return as_earlier(kind)() if scenario.began_with in EARLIER else kind()
