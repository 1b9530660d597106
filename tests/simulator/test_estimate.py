import random

import pytest

from coldfold.workflows.estimate import estimate_storage
from coldfold_agent.progress import Progress
from coldfold_common.units import parse_size
from coldfold_simulator.scenario import load_scenario
from tests.harness import Fleet, run_coldfold, run_coldfold_json
from tests.runtimes import ManualRuntime

MIB = 1 << 20


def write_directory(path, files):
    path.mkdir()
    for name, content in files.items():
        (path / str(name)).write_bytes(content)
    return path


def make_compressible_bytes(seed, size_bytes=MIB):
    return random.Random(seed).randbytes(size_bytes // 2).hex().encode()


def test_estimate_matches_stored_size(tmp_path):
    fleet = Fleet(tmp_path)
    common = {"common": make_compressible_bytes(0, 6 * MIB), "zeros": bytes(MIB)}
    systems = [
        fleet.add_system(name).write_files({**common, "private": make_compressible_bytes(name, 2 * MIB)})
        for name in "ab"
    ]
    for system in systems:
        system.backup()
    stored_bytes = sum(len(entry[0]) for key, entry in fleet.store.objects.items() if key.startswith("data/"))

    result = run_coldfold_json("estimate", *(system.source for system in systems), "-o", tmp_path / "s.toml")
    assert result["stored_bytes"] == pytest.approx(stored_bytes, rel=0.01)
    assert result["dedup_ratio"] == pytest.approx(18 / 10)
    assert [source.shared_percent for source in load_scenario(str(tmp_path / "s.toml")).sources] == [75, 75]
    simulated = run_coldfold_json("simulate", tmp_path / "s.toml", "--change", "0", "--years", "0.01")
    assert simulated["policies"]["coldfold"]["uploaded_bytes"] == pytest.approx(stored_bytes, rel=0.03)
    assert (
        "must be a new file"
        in run_coldfold("estimate", tmp_path, "-o", tmp_path / "s.toml", expected_exit_code=2).stderr
    )


@pytest.mark.parametrize(("changed", "skewed"), [((0, 1), False), ((0, 0), True)])
def test_generations_give_change_growth_and_run_length(tmp_path, changed, skewed):
    files = {index: make_compressible_bytes(index) for index in range(10)}
    paths = [write_directory(tmp_path / "0", files)]
    for step, index in enumerate(changed, 1):
        files[index] = make_compressible_bytes(100 + step)
        paths.append(write_directory(tmp_path / str(step), files))
    (source,) = estimate_storage(ManualRuntime(), paths, 2, (), Progress()).scenario.sources
    assert source.daily_change_percent == pytest.approx(100 * (1 - 0.9**0.5), rel=0.001)
    assert (source.daily_growth_percent, source.skewed, source.backup_every) == (0, skewed, "2d")
    assert source.max_run_blocks == pytest.approx(2 * MIB / 40_000, rel=0.25)


def test_sampled_size_approximates_full_size(tmp_path):
    path = write_directory(tmp_path / "a", {index: b"%100d" % (index % 3000) for index in range(4000)})
    result = estimate_storage(ManualRuntime(), [path], None, (), Progress(), max_blocks=1000)
    assert result.sampling_divisor == 4
    assert parse_size(result.scenario.sources[0].size) == pytest.approx(300_000, rel=0.1)


def test_invalid_paths_are_rejected(tmp_path):
    assert "no data" in run_coldfold("estimate", tmp_path, expected_exit_code=2).stderr
    assert "absent" in run_coldfold("estimate", tmp_path / "absent", expected_exit_code=1).stderr
    assert "two paths" in run_coldfold("estimate", "--generations", tmp_path, expected_exit_code=2).stderr
