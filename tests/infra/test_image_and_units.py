import re
import shlex
import tomllib
from configparser import ConfigParser
from pathlib import Path

from coldfold.workflows.exit_codes import EXIT_BUSY, EXIT_TERMINATED
from tests.harness import Fleet, run_coldfold
from tests.kubernetes.chart import get_job_template, render

ROOT = Path(__file__).resolve().parents[2]
CONTAINERFILE = (ROOT / "infra/image/Containerfile").read_text()


def test_the_image_is_built_from_every_package_and_from_files_that_exist():
    copied = {
        name for line in re.findall(r"^COPY ([^-].*) \S+$", CONTAINERFILE, re.M) for name in line.split()
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert copied >= set(project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"])
    assert [name for name in copied if not (ROOT / name).exists()] == []


def test_every_top_level_name_in_the_wheel_starts_with_coldfold():
    """With `packages` as its only build option, hatchling installs the last component of each path."""
    hatch = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]
    packages = hatch["build"]["targets"]["wheel"]["packages"]
    assert hatch == {"build": {"targets": {"wheel": {"packages": packages}}}}
    assert not (ROOT / "hatch.toml").exists()
    assert [path for path in packages if not Path(path).name.startswith("coldfold")] == []


def test_the_chart_runs_this_version_as_the_images_user():
    pod = get_job_template(render(), "dedup")["spec"]
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert pod["containers"][0]["image"].endswith(f":{version}")
    assert f"useradd --uid {pod['securityContext']['runAsUser']} " in CONTAINERFILE


def test_the_services_command_submits_what_is_due(tmp_path):
    unit = ConfigParser()
    unit.read(ROOT / "infra/systemd/coldfold.service")
    service = unit["Service"]
    assert service["SuccessExitStatus"] == f"{EXIT_BUSY} {EXIT_TERMINATED}"

    fleet = Fleet(tmp_path, location=tmp_path / "repository")
    source = fleet.add_system("test").write_files({"file": b"content"}).source
    (tmp_path / "backup.toml").write_text(f'[sets.files]\npaths = ["{source}"]\n')
    program, *arguments = shlex.split(service["ExecStart"].replace("/etc/coldfold", str(tmp_path)))
    assert program == "coldfold"
    run_coldfold(*arguments, repository=fleet.location)
    assert [snapshot.state for snapshot in fleet.list_snapshots()] == ["submitted"]
