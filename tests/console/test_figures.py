"""The charts' figures: as tables of polls, and against a real server."""

from urllib.parse import urlsplit

import pytest

from tests import models
from tests.server import Server, ones, until

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser

POLL_S = 1.07


def poll(server_id, at, requests, last_at=None):
    """An answer of /admin/server, in which each request took 104 ms, and each batch held two of 2 rows."""
    counts = {"requests": requests, "failures": 0, "batches": requests / 2, "batch_rows": 2 * requests}
    timing = {"latency_counts": [[0.104, requests]], "idle_seconds": 0 if last_at is None else at - last_at}
    return {
        "id": server_id,
        "clock_seconds": at,
        "versions": [{"name": "m", "version": 1, **counts, **timing}],
    }


@pytest.fixture
def replay(console, server):
    """Gives the final series, and the point that was the newest after each poll. A bare time is a lost poll."""
    page = console.open(server.url, token=None)
    script = """async ([polls, version]) => {
        const traffic = new (await import("./console/traffic.js")).Traffic();
        const live = polls.map((poll) => {
            if (poll.id) traffic.record(poll, poll.clock_seconds);
            else traffic.recordSilence(poll);
            return traffic.series("m", version ?? undefined).at(-1);
        });
        return [traffic.series("m", version ?? undefined), live];
    }"""
    return lambda polls, version=None: page.evaluate(script, [polls, version])


def rates(points):
    return [point["requests"] for point in points]


def test_rates_are_right_when_polls_reach_several_servers(replay):
    """Two servers answer in turn, at 10 and 30 requests a second. Then one restarts, and counts from 0."""
    polls = [poll("a", at, 10**6 + 10 * at) if at % 2 else poll("b", at, 30 * at) for at in range(10)]
    polls += [
        poll("a", at, 10**6 + 10 * at) if at % 2 else poll("c", at, 30 * (at - 10)) for at in range(10, 30)
    ]
    series, live = replay(polls)
    assert rates(series[2:]) == [40] * 7 + [10] * 2 + [40] * 19
    assert max(filter(None, rates(live))) == 40
    assert {(point["batch"], point["p50"], point["p95"]) for point in series[2:]} == {(4, 0.104, 0.104)}
    assert set(rates(replay(polls, version=2)[0][2:])) == {0}


def test_a_restart_is_a_gap_and_never_counts_twice(replay):
    for lost in ([], [5, 6, 7]):
        start = 5 + len(lost)
        before = [poll("old", at, 100 * at) for at in range(5)]
        after = [poll("new", at, 100 * (at - start)) for at in range(start, start + 4)]
        for points in replay([*before, *lost, *after]):
            assert rates(points) == [None] + [100] * 4 + [None] * (len(lost) + 1) + [100] * 3


def test_sparse_requests_have_their_true_rate_until_they_stop(replay):
    for period_s, burst in ((0.4, 1), (3, 1), (3, 4), (25, 1)):
        polls = []
        for at in (POLL_S * n for n in range(250)):
            sent = int(min(at, 150) / period_s)
            polls.append(poll("a", at, sent * burst, sent * period_s))
        _, live = replay(polls)
        assert rates(live[30:135]) == [pytest.approx(burst / period_s)] * 105
        assert {(point["p50"], point["batch"]) for point in live[30:135]} == {(0.104, 4)}
        assert (live[-1]["requests"], live[-1]["p50"]) == (0, None)


def test_the_charts_give_a_real_servers_figures_across_a_restart(console, data_dir, tmp_path):
    mixing = models.save(tmp_path / "m.onnx", "(float[N,3] x) => (float[N,3] y) { y = Softmax<axis=0>(x) }")
    rows, median = (console.card(title).locator("strong").first for title in ("Batch size", "Latency"))
    console.expects_lost_requests = True
    with Server(data_dir, mixing, "--backend", "onnxruntime") as server:
        page = console.open(server.url, "models/m")
        expect(console.card("Throughput").locator("strong").first).to_have_text("0")
        server.answer("m", x=ones(8, 3))
        expect(rows).to_have_text("8")
        [stats] = server.http.get("/v2/models/m/stats").json()["model_stats"]
        taken_ms = stats["inference_stats"]["success"]["ns"] / 1e6
        assert float(median.inner_text().removesuffix(" ms")) == pytest.approx(taken_ms, rel=0.02)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(console.card("Throughput").locator("strong").first).to_have_text("\u2013")
    with Server(data_dir, "--backend", "onnxruntime", "--port", urlsplit(server.url).port) as server:
        until(lambda: server.infer("m", x=ones(2, 3)) and rows.inner_text() == "2")
        assert console.card("Throughput").locator(".line").first.get_attribute("d").count("M") == 2
        expect(page.get_by_text("Summed over")).to_have_count(0)
        page.goto("about:blank")


def test_a_reading_of_the_past_ends_with_its_page(console, server):
    page = console.open(server.url, "cache")
    page.get_by_role("link", name="Overview").click()
    header, plot = (
        console.card("Throughput").locator("header"),
        console.card("Throughput").get_by_role("group"),
    )
    plot.hover()
    expect(header).to_contain_text("s ago")
    page.evaluate("history.back()")
    expect(console.card("Disk")).to_be_visible()
    page.mouse.move(1, 1)
    page.evaluate("history.forward()")
    expect(header).to_have_text("Throughput")
    plot.press("ArrowLeft")
    expect(header).to_contain_text("s ago")
    plot.press("Escape")
    expect(header).to_have_text("Throughput")
