"""Clients' names as folders."""

from pathlib import Path

import pytest

from fedmeadow.common import site_names
from fedmeadow.common.errors import InputError
from fedmeadow.common.names.spelling import file_key
from fedmeadow.common.site_names import check_name, folder_name

WIDE = "\U00020000"  # four bytes


def test_a_name_of_too_many_bytes_is_refused_for_a_site_and_shortened_for_a_client(tmp_path):
    names = [WIDE * 64, WIDE * 63 + "\U00020001"]
    for name in names:
        (tmp_path / folder_name(name)).mkdir()
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(InputError, match="255 bytes"):
        check_name(names[0])


@pytest.mark.parametrize(
    "name", ["North", "north", "e\u0301", "病" * 64, WIDE * 63 + "病"], ids=len
)
def test_a_name_that_fits_is_its_folder(name):
    assert folder_name(name) == check_name(name) == name


@pytest.mark.parametrize("pair", [("North", "north"), ("\u00e9", "e\u0301")], ids=ascii)
def test_alike_names_are_refused_only_where_they_would_share_a_folder(tmp_path, monkeypatch, pair):
    def make_folders_as(spell):
        monkeypatch.setattr(Path, "mkdir", lambda path: mkdir(path.with_name(spell(path.name))))

    mkdir = Path.mkdir
    make_folders_as(lambda name: name.encode().hex())
    site_names.check_separate_folders([*pair, "south"], tmp_path / "clients")
    make_folders_as(file_key)
    with pytest.raises(InputError, match="would share one folder"):
        site_names.check_separate_folders([*pair, "south"], tmp_path / "clients")
    assert not list(tmp_path.iterdir())
