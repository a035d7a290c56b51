"""What a report says of FedPW's weights."""

from fedmeadow.analysis.reports.findings import fedpw_sections


def test_it_counts_the_rounds_that_each_track_led_and_the_top_quarters_weight():
    weights = [[0.1, 0.4, 0.3, 0.2], [0.1, 0.1, 0.4, 0.2, 0.1, 0.1], [0.5, 0.5]]
    rounds = [
        {"round": number, "fedpw": {"balance": balance, "weights": dict(enumerate(shares))}}
        for number, balance, shares in zip((1, 2, 3), (0.7, 0.2, 0.4), weights, strict=True)
    ]
    [section] = fedpw_sections([*rounds, {"round": 4, "fedpw": {"weights": {"a": 1.0}}}])
    assert "consensus led in 1 of 3 rounds" in section.aside
    assert f"had {(40 + (40 + 20 / 2) + 50 / 2) / 3:.1f} %" in section.aside
    assert list(fedpw_sections([{"round": 1}])) == []
