"""Ctrl-C arrives as KeyboardInterrupt, wherever in the extension module it strikes."""

import pytest

from helpers import PATIENT, run_script

PRELUDE = """
    import os, random, signal, time, numpy as np, tensorferry
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    ep = tensorferry.Endpoint("ep")
    """


@pytest.mark.parametrize("call", ["ep.recv(timeout=0)", "ep.send('ep', {}, timeout=-1)"])
def test_while_one_of_our_errors_is_raised(tmp_path, call):
    code = f"""
    def fail_often():
        for _ in range(100):
            try:
                {call}
            except tensorferry.Error:
                pass

    for _ in range(300):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.003))
            while True:
                fail_often()
                time.sleep(0)  # Python can overlook a signal until it next releases the GIL.
        except KeyboardInterrupt:
            pass
    """
    run_script(tmp_path, PRELUDE + code, timeout=PATIENT)


@pytest.mark.parametrize(
    "call",
    [
        "ep.recv(timeout=argument)",
        "ep.send('ep', argument)",
        "ep.put({}, readers=argument)",
        "ep.get(ep.put({'x': np.ones(4)}), select={'x': slice(argument, None)})",
        "tensorferry.pin(np.ones(4), argument)",
    ],
)
def test_while_an_argument_is_converted(tmp_path, call):
    code = f"""
    class Argument:
        def interrupt(self, *_):
            signal.raise_signal(signal.SIGALRM)

        __float__ = __index__ = __getattr__ = interrupt
        __le__ = __ge__ = lambda *_: True

    argument = Argument()
    try:
        {call}
    except KeyboardInterrupt:
        print("interrupted")
    """
    assert run_script(tmp_path, PRELUDE + code).stdout == "interrupted\n"


def test_while_a_dropped_endpoint_waits_for_its_sends(tmp_path):
    code = """
    dropped = tensorferry.Endpoint(config={"send_timeout": "1h"})
    dropped.send("absent", {}, blocking=False)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        del dropped
        os.getpid()  # Python raises after a call.
    except KeyboardInterrupt:
        print("interrupted")
    """
    assert run_script(tmp_path, PRELUDE + code).stdout == "interrupted\n"
