"""The fleet's key is refused unless it is strong and private, and no error repeats it."""

import os
import stat

import pytest

from p2p_recon.core.errors import InputError
from p2p_recon.network.sockets.keys import check_key, new_key, read_key, write_key

KEY = new_key()


def test_new_keys_differ_and_pass():
    assert len({check_key(new_key()) for _ in range(2000)}) == 2000


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("correct horse battery staple", "64 hexadecimal"),
        (KEY[:-1], "64 hexadecimal"),
        (KEY.encode(), "64 hexadecimal"),
        (int(KEY, 16), "64 hexadecimal"),
        ("0" * 64, "weak"),
        ("0123456789abcdef" * 4, "weak"),
        (bytes(range(32)).hex(), "weak"),
    ],
    ids=["words", "short", "bytes", "number", "zeros", "repeat", "count"],
)
def test_a_bad_key_is_refused_and_not_repeated(key, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        check_key(key)
    assert str(key)[2:12] not in str(refusal.value)


def test_a_key_file_is_private_whatever_the_umask_and_is_never_overwritten(tmp_path):
    path, umask = tmp_path / "fleet.key", os.umask(0)
    try:
        write_key(path, KEY)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(InputError, match="exists"):
        write_key(path, new_key())
    assert read_key(path) == KEY


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620])
def test_a_key_file_that_is_open_to_others_is_refused(tmp_path, mode):
    write_key(tmp_path / "fleet.key", KEY)
    (tmp_path / "fleet.key").chmod(mode)
    with pytest.raises(InputError, match=r"chmod 600 .*fleet\.key"):
        read_key(tmp_path / "fleet.key")


def test_a_key_file_may_come_from_an_editor(tmp_path):
    (tmp_path / "fleet.key").touch(0o600)
    (tmp_path / "fleet.key").write_text(f"{KEY.upper()} \r\n", encoding="utf-8-sig")
    assert read_key(tmp_path / "fleet.key") == KEY


def test_a_key_in_place_of_its_file_is_not_repeated():
    with pytest.raises(InputError, match="not the key itself") as refusal:
        read_key(KEY)
    assert KEY not in str(refusal.value)
