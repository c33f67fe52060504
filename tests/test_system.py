import pytest

from hicache import system


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "8000000000", "cpu.max": "50000 100000"},
        {
            "memory/memory.limit_in_bytes": "8000000000",
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_container_limits_count(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert system.allowed_cores(tmp_path) == 1
    assert 0 < system.available_memory_bytes(tmp_path) < 8e9


def test_an_unlimited_container_is_the_whole_machine(tmp_path):
    expected = system.allowed_cores(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert system.allowed_cores(tmp_path) == expected
