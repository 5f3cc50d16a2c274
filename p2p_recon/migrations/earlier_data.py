"""How versions 0.1 and 0.2 read data, where no key says so. Their unfinished runs depend on it."""

from typing import ClassVar

from p2p_recon.scenario.data import Data


class EarlierData(Data):
    trains_on_val: ClassVar[bool] = True
    tests_each_client: ClassVar[bool] = False
    follows_frames_in_pairs: ClassVar[bool] = False
    redraws: ClassVar[bool] = False


def as_read_earlier(settings: Data) -> Data:
    return EarlierData.model_construct(settings.model_fields_set, **dict(settings))
