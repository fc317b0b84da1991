import _thread
import subprocess
import sys
import threading
import time

import pytest

from imatrix.interrupts import uninterrupted


def test_ctrl_c_waits_for_an_action_however_often_it_comes():
    steps = []

    def action():
        for step in range(3):
            time.sleep(0.05)
            _thread.interrupt_main()
            steps.append(step)
        time.sleep(0.6)

    with pytest.raises(KeyboardInterrupt):
        uninterrupted(action, threading.Lock())
    assert steps == [0, 1, 2]


def test_an_actions_result_or_error_is_the_callers():
    assert uninterrupted(lambda: 7, threading.Lock()) == 7
    with pytest.raises(ZeroDivisionError):
        uninterrupted(lambda: 1 / 0, threading.Lock())


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGHUP")
def test_a_signal_is_raised_once_at_a_check_and_an_ignored_one_stays_ignored():
    program = """if True:
        import signal
        from imatrix import interrupts
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        interrupts.install()
        signal.raise_signal(signal.SIGHUP)
        try:
            with interrupts.deferred():
                signal.raise_signal(signal.SIGTERM)
                print("deferred")
                interrupts.check()
                print("never")
        except interrupts.Terminated:
            signal.raise_signal(signal.SIGINT)
            interrupts.check()
            print("saved")
    """
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [
        b"deferred",
        b"saved",
    ]
