"""A pytest process that hears of a test's setup only once a rank has died in its call."""

import os

from pglife._pytest.pool import Pool
from tests.support import leaks

send = Pool.send


def send_and_look_away(pool, **order):
    send(pool, **order)
    if order["do"] == "run" and "dies" in os.environ["PYTEST_CURRENT_TEST"]:
        leaks.until(lambda: not pool.is_alive(), "the death")


Pool.send = send_and_look_away
