"""One domain as a source gives it, and several as one data set."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from p2p_recon.core.arrays import Ids
from p2p_recon.core.dataset import Dataset, last_of_each_class, last_share_of_each
from p2p_recon.core.errors import InputError, suggest
from p2p_recon.scenario.data import MAX_STAGES, SOURCE_KEY, Data


class Domain(NamedTuple):
    inputs: NDArray[Any]
    ids: Ids
    names: NDArray[Any]
    classes: NDArray[Any]
    """Each row's, by name."""
    is_test: NDArray[np.bool_] | None = None
    """None if the source has no split of its own."""

    skipped: Mapping[str, str] = MappingProxyType({})


class Source(NamedTuple):
    title: str
    names: Sequence[str]
    """Of its domains, in its own order."""
    read: Callable[[str], Domain]
    notes: tuple[str, ...] = ()


def chosen_domains(source: Source, settings: Data) -> Dataset:
    """Only these are read."""
    wanted = settings.domains if isinstance(settings.domains, tuple) else source.names
    if len(wanted) > MAX_STAGES:
        cause = f"{source.title} has {len(wanted):,}, over the limit of {MAX_STAGES}; name some"
        raise InputError(cause, key="data.domains")
    for name in wanted:
        if name not in source.names:
            cause = f"{source.title} has no domain {name!r}; {suggest(name, source.names)}"
            raise InputError(cause, key="data.domains")
    return _joined(source, {name: source.read(name) for name in dict.fromkeys(wanted)}, settings)


def _joined(source: Source, domains: Mapping[str, Domain], settings: Data) -> Dataset:
    title, parts = source.title, list(domains.values())
    class_names, labels = np.unique(
        np.concatenate([at.classes for at in parts]), return_inverse=True
    )
    if len(class_names) < 2:
        raise InputError(f"{title} has only the class {class_names[0]!s}", key=SOURCE_KEY)
    return Dataset(
        title=title,
        inputs=np.concatenate([part.inputs for part in parts]),
        ids=np.concatenate([part.ids for part in parts]),
        names=np.concatenate([part.names for part in parts]),
        labels=labels,
        is_test=np.concatenate([_split(*each, settings) for each in domains.items()]),
        class_names=class_names,
        field_classes=len(class_names),
        domains=np.repeat(np.arange(len(parts)), [len(part.ids) for part in parts]),
        domain_names=tuple(domains),
        has_own_split=all(part.is_test is not None for part in parts),
        notes=source.notes,
        skipped={name: why for part in parts for name, why in part.skipped.items()},
    )


def _split(name: str, domain: Domain, settings: Data) -> NDArray[np.bool_]:
    if domain.is_test is not None:
        return domain.is_test
    labels = np.unique(domain.classes, return_inverse=True)[1]
    if settings.test_share is not None:
        return last_share_of_each(labels, settings.test_share)
    if (is_test := last_of_each_class(labels, settings.test_per_class)).all():
        cause = f"{settings.test_per_class} leaves nothing to learn the domain {name!r} from"
        raise InputError(cause, key="data.test_per_class")
    return is_test
