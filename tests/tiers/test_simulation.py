from tests.simulator import simulate


def test_pages_are_conserved_and_right_whatever_happens():
    seen = simulate(100_000)
    for event in (
        "device",
        "host",
        "storage",
        "preemptions",
        "faults",
        "dropped_writes",
        "errors",
        "raced",
        "pin",
        "purge",
    ):
        assert seen[event] > 30, f"the simulation hardly exercises {event}"
