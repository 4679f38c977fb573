import sys


def test_light(tmp_path):
    assert "torch" not in sys.modules
