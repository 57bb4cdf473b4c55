"""The short soak. Memory is judged only by the long one, `python -m benchmarks.soak`."""

from benchmarks.soak.run import FAULTS, Soak


def test_a_short_soak(tmp_path):
    outcome = Soak(tmp_path, clients=10).run(seconds=6, kill_every=0.7, roll_every=0.2)
    assert not outcome.problems
    assert {fault: outcome.requests[fault] for fault in FAULTS} == dict.fromkeys(FAULTS, 0)
    assert outcome.kills["workers"] and outcome.kills["clients"] and outcome.kills["gateways"]
    assert outcome.rude_calls
    assert outcome.rollouts["versions shipped"]
    assert outcome.requests["TIMED_OUT"] and outcome.requests["INTERRUPTED"]
    assert len(+outcome.answered) == 5
