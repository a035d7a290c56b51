from pydantic import BaseModel

from fedmeadow.common.notices import Notice, Notices, Severity


def test_a_notice_is_kept_and_heard_once_and_in_order():
    heard = []
    notices = Notices([Notice("Stored.")], heard.append)
    notices.caveat("A site is missing.")
    notices.note("Stored.")
    notices.extend([Notice("Odd.", Severity.WARNING)], prefix="north: ")
    notices.caveat("A site is missing.")
    assert [notice.text for notice in heard] == ["A site is missing.", "north: Odd."]
    assert notices.texts() == ["Stored.", "A site is missing.", "north: Odd."]
    assert notices.texts(Severity.WARNING, Severity.NOTE) == ["Stored.", "north: Odd."]


def test_notices_survive_being_stored():
    class Stored(BaseModel):
        notices: list[Notice]

    notices = Notices()
    notices.doubt("Is 'other' a class?", settled_by="data.classes")
    text = Stored(notices=list(notices)).model_dump_json()
    assert Stored.model_validate_json(text).notices == list(notices)
