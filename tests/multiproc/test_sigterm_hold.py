"""A held SIGTERM is never lost, and never made up."""

import os
import signal

import pytest

from pglife._os.sigterm_hold import SigtermHold


def held(jobs, meanwhile, **options):
    """Return the process that has done this during a hold, once it has ended."""

    def program():
        hold = SigtermHold()
        hold.begin()
        meanwhile()
        print("held" if hold.has_come else "nothing came", flush=True)
        hold.end(**options)
        print("ended", flush=True)
        os.kill(os.getpid(), signal.SIGTERM)

    process = jobs.rank(program, tidy=False)
    return process.wait(), process.output.splitlines()


def sigterm():
    signal.raise_signal(signal.SIGTERM)


def test_the_signal_kills_at_the_end_of_the_hold(jobs):
    assert held(jobs, sigterm) == (-signal.SIGTERM, ["held"])


def test_a_hold_that_ends_without_delivery_drops_the_signal(jobs):
    assert held(jobs, sigterm, deliver=False) == (-signal.SIGTERM, ["held", "ended"])


@pytest.mark.parametrize(
    ("handler", "code"), [(signal.SIG_DFL, -signal.SIGTERM), (signal.SIG_IGN, 0)]
)
def test_a_handler_that_the_script_sets_meanwhile_stays_and_is_no_signal(jobs, handler, code):
    found = held(jobs, lambda: signal.signal(signal.SIGTERM, handler))
    assert found == (code, ["nothing came", "ended"])
