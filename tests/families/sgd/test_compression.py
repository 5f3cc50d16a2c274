import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2p_recon.core.codec import Codecs
from p2p_recon.core.registry import CODECS
from p2p_recon.core.streams import Stream
from p2p_recon.families.sgd.compression import WHOLE, Compressor, Sparse


def compressor(name, sizes, *, feeds_back=True, **options):
    codecs = Codecs(CODECS.built_in_class(name), Sparse.Options(**options))
    return Compressor(codecs, np.zeros(sum(sizes), np.float32), sizes, Stream(0), feeds_back)


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("float32", {}, 4000),
        ("float16", {}, 2000),
        ("int8", {}, 1000 + 2 * 8),
        ("top-k", {"share": 0.01}, 10 * (2 + 4)),
        ("top-k", {"share": 0.5, "values": "float16"}, 125 + 500 * 2),
        ("random-k", {"share": 0.01}, 4 + 10 * 4),
    ],
)
def test_a_message_has_the_bytes_that_its_format_says(name, options, size):
    packer = compressor(name, [990, 10], **options)
    weights = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    assert len(packer.pack_model(weights)) == packer.size() == size
    assert len(packer.pack_model(np.full(1000, np.nan, np.float32))) == size


@pytest.mark.parametrize("name", ["float16", "int8", "int4", "top-k", "random-k"])
def test_with_error_feedback_the_changes_that_arrive_add_up_to_those_made(name):
    change, errors = np.random.default_rng(0).normal(size=50).astype(np.float32), []
    for feeds_back in (True, False):
        packer = compressor(name, [40, 10], feeds_back=feeds_back, share=0.2)
        arrived = [packer.unpack(packer.pack_change(change), None) for _ in range(1000)]
        errors.append(np.abs(np.mean(arrived, axis=0, dtype=np.float64) - change).max())
    assert errors[0] < errors[1] / 20


@pytest.mark.parametrize("name", ["float16", "int4", "random-k"])
@pytest.mark.parametrize("part", [WHOLE, slice(1, None, 2), np.array([3, 9, 10, 20, 21])])
def test_buffers_arrive_exactly_and_spoil_no_tensors_scale(name, part):
    weights = np.concatenate([np.linspace(0, 1e-3, 10), np.linspace(5, 6, 10), [1e7, 1e7 + 1]])
    weights = weights.astype(np.float32)
    codecs = Codecs(CODECS.built_in_class(name), Sparse.Options())
    packer = Compressor(codecs, 0 * weights, [10, 10], Stream(0), feeds_back=True)
    sent = weights if part is None else weights[part]
    packed = packer.pack_model(weights, part)
    assert len(packed) == packer.size(part)
    found = packer.unpack(packed, sent * (sent < 1e6), part)
    assert found[-1] == sent[-1]
    assert (abs(found - sent) <= np.where(sent < 1, 1e-4, 0.1)).all()


def test_top_k_sends_a_models_largest_changes_until_all_have_arrived():
    weights, theirs = np.arange(1, 11, dtype=np.float32), np.zeros(10, np.float32)
    packer = compressor("top-k", [10], share=0.2)
    for sent in (2, 4, 6, 8, 10):
        theirs = packer.unpack(packer.pack_model(weights), theirs)
        assert theirs.tolist() == [0] * (10 - sent) + weights[-sent:].tolist()


@given(st.sampled_from(list(CODECS.built_in)), st.integers(1, 300), st.randoms())
def test_what_is_screened_as_sound_unpacks_to_finite_weights(name, size, rng):
    packer = compressor(name, [size])
    packed = packer.pack_model(np.linspace(-1, 1, size, dtype=np.float32))
    assert packer.is_sound(packed)
    assert not packer.is_sound(packed + b"\0")
    if packer.is_sound(noise := rng.randbytes(len(packed))):
        assert np.isfinite(packer.unpack(noise, None)).tolist() == [True] * size
