"""The fault policy as a table. No process is started."""

import signal

import pytest

from surefeed._base.options import Options
from surefeed._batches.status import Activity, Stage
from surefeed._epoch.faults import History, Made, Situation, decide, decide_made
from surefeed._executors.protocol import Fault, Report, Rung

FORK, FRESH, HERE = Rung.FORK, Rung.FRESH, Rung.HERE


def fault(kind, detail="", worker=0, batch=0, machine=""):
    report = Report(1, Activity(Stage.FETCHING, batch, 0, []), "")._replace(machine=machine)
    return Fault(kind, worker, ((batch, 1),), report, detail)


CRASH, KILLED = fault("died", str(-signal.SIGSEGV)), fault("died", str(-signal.SIGKILL))
TOUCH, DEADLOCK, STALL, SLOW = map(fault, ("touched", "deadlocked", "stalled", "overdue"))
ERROR, GOOD = fault("raised", "RuntimeError"), Made(0, 0)

# What is known, the events in turn, and for each the action and the rung that it leads to.
TABLE = {
    "a death by chance": ({}, [CRASH, GOOD], ["replace", "wait"]),
    "a crash of the fork's": ({}, [CRASH, CRASH, GOOD], ["replace", FRESH, "wait"]),
    "a sample's own crash": ({}, [CRASH] * 3, ["replace", FRESH, "raise"]),
    "which may be skipped": ({"may_skip": True}, [CRASH] * 3, ["replace", FRESH, FORK]),
    "and never enters the training process": (
        {"can_ship": False, "has_delivered": True},
        [CRASH] * 2,
        ["replace", "raise"],
    ),
    "SIGKILL is not the fork's doing": ({}, [KILLED] * 2, ["replace", "raise"]),
    "no restarts": ({"options": Options(max_restarts=0)}, [KILLED], ["raise"]),
    "a stream with no state": ({"keeps_place": False, "may_replay": False}, [CRASH], ["raise"]),
    "a shared queue or lock": ({"loses_shared": True}, [CRASH], ["raise"]),
    "a touch": ({}, [TOUCH, GOOD], [FRESH, "wait"]),
    "a touch of what can't be shipped": ({"can_ship": False}, [TOUCH], [HERE]),
    "a touch that fresh workers fail on": ({}, [TOUCH, Made(0, 0, ("OSError",), True)], [FRESH, HERE]),
    "a deadlock on a lost thread": ({"lost_threads": True}, [DEADLOCK, DEADLOCK], [FRESH, HERE]),
    "the dataset's own deadlock": ({}, [DEADLOCK, DEADLOCK], [FRESH, "wait"]),
    "the sample's own stall": ({"lost_threads": True}, [STALL, STALL, GOOD], [FRESH, "wait", FORK]),
    "an error of the fork's": ({}, [ERROR, GOOD], [FRESH, "wait"]),
    "the sample's own error": ({}, [ERROR, Made(0, 0, ("RuntimeError",), True)], [FRESH, FORK]),
    "a fork that was asked for": ({"is_guarded": False}, [DEADLOCK], ["wait"]),
    "a sample past its time": ({"options": Options(max_retries=1)}, [SLOW] * 2, ["replace", "skip"]),
}


@pytest.mark.parametrize("name", TABLE)
def test_table(name):
    known, events, expected = TABLE[name]
    situation, history, found = Situation(owed=(0,))._replace(**known), History(), []
    for event in events:
        decision, history = (decide_made if isinstance(event, Made) else decide)(event, history, situation)
        found.append(decision.action if decision.rung is None else decision.rung)
        situation = situation._replace(
            rung=situation.rung if decision.rung is None else decision.rung, now=situation.now + 9
        )
    assert found == expected


def test_a_lost_node_is_one_restart_and_another_node_is_one_more():
    situation, history, actions = Situation(Options(max_restarts=1), FRESH, is_guarded=False), History(), []
    for worker, machine in enumerate("aaab"):
        death = fault("died", "1", worker, worker, machine)
        decision, history = decide(death, history, situation._replace(now=5.0 * worker))
        actions.append(decision.action)
    assert actions == ["replace"] * 3 + ["raise"]
