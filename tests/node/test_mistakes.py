"""A user's slips must give an error, and neither a wrong answer nor a lost file."""

import time

import pandas as pd
import pytest

from p2p_recon import InputError, Node

KEY = Node.new_key()


def test_the_name_of_a_column_of_labels_is_not_learnt_as_a_label(tmp_path):
    with Node(tmp_path, key=KEY) as robot, pytest.raises(InputError, match="one of its columns"):
        robot.learn([[1, 2]], pd.DataFrame({"label": ["mug"]}))


def test_contacts_overwrite_contacts_but_no_record(tmp_path):
    record = tmp_path / "a.record"
    with Node(tmp_path / "a", key=KEY, peers=None, record=record) as a:
        a.learn([[1, 2]], "mug")
        with Node(tmp_path / "b", key=KEY, peers=[a.address]) as b:
            deadline = time.monotonic() + 30
            while not (a.status()["links"] and b.status()["links"]):
                assert time.monotonic() < deadline
                time.sleep(0.01)
    for _ in range(2):
        Node.write_contacts(record, tmp_path / "contacts.csv")
    with pytest.raises(InputError, match="would overwrite"):
        Node.write_contacts(record, record)
    assert Node.replay(record).counts == {"mug": 1}
