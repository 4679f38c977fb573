import logging
import sys

import pytest

from tests.programs.plugin.notes import note

logger = logging.getLogger("own")


@pytest.fixture(params=[False, True, False])
def propagate(request):
    logger.propagate = request.param
    logging.warning("in setup")


class Ordinary:
    def test_once(self, propagate, caplog):
        logger.warning("in call")
        logging.info("detail")
        note((caplog.messages, len(caplog.get_records("setup"))))
        logging.basicConfig(force=True, stream=sys.stdout)  # which removes pytest's handlers


class TestHere(Ordinary): ...


@pytest.mark.pglife(world_size=1)
class TestInARank(Ordinary): ...


class TestHereAgain(Ordinary): ...
