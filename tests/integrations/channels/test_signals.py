import pytest

from loomfile.integrations.channels.signals import Signal, read_signals
from loomfile.state.events import Asked

UP, DOWN = Signal("ann", thumb=True), Signal("bob", thumb=False)
REVISE, CHOICES, INSIDE = {"revise": "plan"}, {"choices": ["ship", "no"]}, {"from_inside": True}


def bob(text):
    return Signal("bob", text)


@pytest.mark.parametrize(
    ("ask", "signals", "expected"),
    [
        ({}, [bob("Yes!")], (True, "", None)),
        ({}, [bob("yes: after lunch")], (True, "after lunch", None)),
        ({}, [bob("yes?"), bob("yesterday"), bob("not yet")], None),
        ({}, [UP, DOWN], (False, "", None)),
        ({}, [UP, bob("No, too big")], (False, "too big", None)),
        ({}, [bob("no"), bob("yes")], (False, "", None)),
        (REVISE, [UP, DOWN, Signal("ann", "why?")], None),
        (REVISE, [bob("no"), bob("split it")], (False, "split it", None)),
        (REVISE, [DOWN, bob("stop")], (False, "", None)),
        (REVISE, [bob("stop using tabs")], (False, "stop using tabs", None)),
        (CHOICES, [UP, bob("yes")], None),
        (CHOICES, [bob("no")], (True, "", "no")),
        (CHOICES, [bob("no"), Signal("ann", "ship")], None),
        (CHOICES, [bob("no"), Signal("ann", "ship"), bob("ship")], (True, "", "ship")),
        (INSIDE, [UP], None),
        (INSIDE, [bob("no")], (True, "no", None)),
        (INSIDE, [DOWN], (False, "", None)),
    ],
)
def test_what_signals_add_up_to(ask, signals, expected):
    answer = read_signals(Asked("id", "review", "review", "", "Ship it?", **ask), signals).answer
    assert (answer and answer[:3]) == expected
