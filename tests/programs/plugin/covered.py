import pytest


@pytest.mark.parametrize("number", range(2))
def test_pick(pglife_stage, number):
    import subject

    assert subject.pick(pglife_stage.rank) == pglife_stage.rank
