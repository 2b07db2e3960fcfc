"""The number of usable cores."""

from onert_train import machine


def test_the_core_count_follows_the_cpu_quota_of_a_parent_cgroup(tmp_path, monkeypatch):
    (tmp_path / "a" / "b").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/a/b\n")
    (tmp_path / "a" / "b" / "cpu.max").write_text("max 100000\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda pid: range(8), raising=False)
    assert machine.count_usable_cores() == 8
    (tmp_path / "a" / "cpu.max").write_text("250000 100000\n")
    assert machine.count_usable_cores() == 3
