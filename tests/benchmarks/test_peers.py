"""The parts of the peer benchmark that decide what it reports. No server is started."""

from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.peers import tables, targets
from benchmarks.peers.__main__ import main
from benchmarks.peers.answers import STAMPS, Expected, WrongAnswer
from benchmarks.peers.limit_targets import limit_verdicts
from benchmarks.peers.processes import peak_of
from benchmarks.peers.results import FAILED, NO_MEMORY, NO_TIME, Cell, Figures, Results, Turn
from benchmarks.peers.rivals import RIVALS
from benchmarks.peers.schedule import Heat, left_out, stages
from benchmarks.peers.servers.model import Plan, open_session
from benchmarks.peers.wire_targets import wire_verdicts
from benchmarks.peers.workloads import WORKLOADS


def timed(workload, rival, median_ms, callers=1, per_second=None, tuning="single"):
    figures = Figures(50, median_ms, 2 * median_ms, per_second or 1e3 / median_ms, 0.25, 0.5, 100)
    return Cell(workload, callers, rival, tuning, figures)


def results_of(*cells):
    rivals = [RIVALS[name] for name in RIVALS if name in {cell.rival for cell in cells}]
    return Results(
        {"Machine": "made up"},
        {cell.workload: WORKLOADS[cell.workload].title for cell in cells},
        {rival.name: rival.title for rival in rivals},
        {rival.name: rival.side for rival in rivals},
        list(cells),
    )


def test_figures_pool_the_turns():
    milliseconds = [n / 1e3 for n in range(1, 201)]
    turns = [Turn(milliseconds[100:], 3.0, 0.1, 0.3), Turn(milliseconds[:100], 1.0, 0.1, 0.5)]
    assert vars(Figures.of(turns, 3_000_000)) == pytest.approx(vars(Figures(200, 100.5, 198, 50, 1, 4, 3)))
    assert Figures.of([Turn([0.002, 0.009, 0.001], 1, 0)], 0).p99_ms == pytest.approx(9)


def test_peak_memory_splits_shared_pages_and_counts_what_was_freed():
    text = "Pid: 7\nVmHWM:\t 900 kB\nVmRSS:\t 700 kB\nPss_Anon: 100 kB\nPss_File: 90 kB\nPss_Shmem: 250 kB\n"
    assert peak_of(text) == (100 + 250 + 200) * 1024


@pytest.mark.parametrize("exact", [True, False])
def test_wrong_answers_are_caught(exact):
    right = np.arange(10_000, dtype=np.float32)
    expected = Expected.of(right, exact=exact)
    expected.check_whole(right.copy())
    half_written, not_a_number, one_wrong = right.copy(), right.copy(), right.copy()
    half_written[5000:], not_a_number[0], one_wrong[1] = 0, np.nan, 7
    for wrong in (half_written, not_a_number, right[:-1], right.view(np.int32), right.reshape(100, 100)):
        with pytest.raises(WrongAnswer):
            expected.check(wrong)
    with pytest.raises(WrongAnswer):
        expected.check_whole(one_wrong)


def test_only_a_network_may_round_differently():
    right = np.ones(10, np.float32)
    Expected.of(right, exact=False).check_whole(right + np.float32(1e-5))
    with pytest.raises(WrongAnswer, match="element 0"):
        Expected.of(right, exact=True).check(right + np.float32(1e-5))


@pytest.mark.parametrize("name", ["echo", "touch-0.6mb", "read-0.6mb", "inout-0.6mb", "frames"])
def test_each_model_gives_its_answer_and_a_stale_one_is_caught(name, tmp_path):
    workload = WORKLOADS[name]
    model = workload.model
    session = open_session(Plan(str(model.write(model, tmp_path)), model.inputs, model.output, 1, 1, 1, 0, 0))
    answers, inputs = workload.answers(run=None), workload.new_inputs()
    inputs["x"].flat[0] = STAMPS[1]
    (answer,) = session.run(None, inputs)
    answers[1].check_whole(answer)
    with pytest.raises(WrongAnswer):
        answers[0].check(answer)


def test_the_lane_is_held_against_the_fastest_peer_and_a_loss_is_named():
    results = results_of(
        *(timed("echo", rival, ms) for rival, ms in (("lane", 0.05), ("mosec", 0.25), ("litserve", 2))),
        *(timed("read-19mb", rival, ms) for rival, ms in (("lane", 2), ("triton-shm", 8))),
        *(timed("frames", rival, ms) for rival, ms in (("in-process", 1), ("lane", 4), ("mosec", 2))),
        # No serving cost is visible here, so this small loss counts only against in-process.
        *(timed("resnet50", rival, ms) for rival, ms in (("in-process", 48), ("lane", 50), ("mosec", 49))),
    )
    assert [(each.ratio, each.outcome, each.note) for each in targets.verdicts(results)] == [
        (pytest.approx(5), "MISSED", "mosec"),
        (pytest.approx(4), "met", "Triton, shared memory"),
        (pytest.approx(0.25), "MISSED", ""),
        (pytest.approx(0.96), "MISSED", ""),
        (
            pytest.approx(0.5),
            "MISSED",
            "leads in 2 of 3; least: 1080p frame, inverted, 1 caller, against mosec",
        ),
    ]


def test_several_callers_are_ranked_by_throughput_under_the_best_tuning():
    results = results_of(
        timed("echo", "lane", 9, 32, per_second=6000),
        timed("echo", "mosec", 1, 32, per_second=2000),
        timed("echo", "mosec", 2, 32, per_second=3000, tuning="batched"),
    )
    assert targets.lane_against(results, "peer", "echo", 32) == (2, "mosec")


def test_a_failure_never_reads_as_a_plain_win():
    broken = [Cell("echo", 1, rival, "single", None, FAILED, "boom") for rival in ("mosec", "lane")]
    first, everywhere = targets.verdicts(
        results_of(timed("echo", "lane", 0.1), timed("echo", "litserve", 2), broken[0])
    )
    assert "failed: mosec" in first.note and "some peers failed" in everywhere.note
    first, everywhere = targets.verdicts(results_of(timed("echo", "mosec", 2), broken[1]))
    assert (first.outcome, everywhere.outcome) == ("not measured", "MISSED")


def test_http_is_held_against_peers_on_the_wire_alone():
    times = {"our-http-bare": 0.2, "triton-shm": 0.1, "mosec": 0.25, "triton-http-bare": 0.5}
    results = results_of(*(timed("echo", rival, ms) for rival, ms in times.items()))
    assert [(each.ratio, each.outcome) for each in wire_verdicts(results)] == [
        (1.25, "met"),
        (1.25, "MISSED"),
    ]
    assert "| 4-byte echo | 0.2 / 0.4† | 0.25 / 0.5† (mosec) | 1.25x |" in tables.summary(results)


def test_the_lane_is_held_against_a_bare_socket_and_against_itself_asleep():
    times = {
        "in-process": 0.01,
        "lane": 0.03,
        "ping-pong": 0.025,
        "lane-quota": 0.2,
        "lane-quota-asleep": 0.1,
    }
    results = results_of(*(timed("echo", rival, ms) for rival, ms in times.items()))
    assert [(each.ratio, each.outcome) for each in limit_verdicts(results)] == [
        (pytest.approx(1.25), "met"),
        (0.5, "MISSED"),
    ]


def test_cells_are_left_out_for_memory_or_time_and_say_which():
    rivals, crowd = [RIVALS["triton-grpc"], RIVALS["lane"]], Heat(WORKLOADS["touch-19mb"], 32)
    assert left_out(crowd, rivals, 10e9, thorough=True) == {}
    assert left_out(crowd, rivals, 10e9, thorough=False) == {"triton-grpc": NO_TIME}
    assert left_out(crowd, rivals, 4e9, thorough=True) == {"triton-grpc": NO_MEMORY}


def test_every_workload_meets_every_number_of_callers():
    planned = stages(list(WORKLOADS.values()), [1, 8, 32])
    heats = {(heat.workload.name, heat.callers) for stage in planned for heat in stage.heats}
    assert heats == {(name, callers) for name in WORKLOADS for callers in (1, 8, 32)}


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.004148, "0.00415"), (2.5, "2.5"), (10.0, "10"), (99.96, "100"), (12345, "12,300"), (0, "0")],
)
def test_numbers_have_three_digits(value, text):
    assert tables.number(value) == text


def test_a_stored_run_is_redrawn_with_its_gaps_and_failures(tmp_path):
    results = results_of(
        timed("echo", "lane", 0.05),
        timed("echo", "mosec", 0.25),
        Cell("echo", 1, "litserve", "single", None, FAILED, "WrongAnswer: element 0\nis 1"),
        Cell("echo", 1, "our-grpc", "single", None, NO_MEMORY),
    )
    (tmp_path / "peers.json").write_text(results.to_json())
    assert main(["--redraw", str(tmp_path / "peers.json"), "--output", str(tmp_path)]) == 1
    summary = (tmp_path / "peers.md").read_text(encoding="utf-8")
    assert "| 4-byte echo | 0.05 / 0.1† | (memory) | 0.25 / 0.5† (mosec) | 5x |  |" in summary
    assert "- LitServe (echo x 1, single): `WrongAnswer: element 0 is 1`" in summary
    details = (tmp_path / "peers-details.md").read_text(encoding="utf-8")
    assert "| 4-byte echo | 0.1† | (memory) | FAILED | 0.5† |" in details
    assert "| 4-byte echo | 0.75 | (memory) | FAILED | 0.75 |" in details
    assert {"0.05", "0.25", "failed", "memory"} <= set(
        ElementTree.parse(tmp_path / "peers.svg").getroot().itertext()
    )


def test_an_unknown_name_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        main(["--peers", "mosek"])
    assert "nothing is named 'mosek'; choose from in-process, lane" in capsys.readouterr().err
