"""Programs for tests and benchmarks, installed into .tools/ with nothing but Python.

`python -m tests.servers.tools [PACKAGE...]` installs them ahead of their first use.
"""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2] / ".tools"

CONDA_VERSIONS = {
    "etcd": "3.4.16",
    "kubernetes-client": "1.34.3",
    "kubernetes-server": "1.34.3",
    "kubernetes-helm": "4.2.0",
    "seaweedfs": "4.18",
    "openjdk": "25.0.2",
    "opentofu": "1.11.5",
    "terraform-provider-aws": "6.46.0",
    "restic": "0.18.1",
    "prometheus": "2.34.0",
    "nodejs": "26.10.0",
}
NPM_VERSIONS = {"azurite": "3.37.0"}
VERSIONS = CONDA_VERSIONS | NPM_VERSIONS

PACKAGE_OF_PROGRAM = {
    "azurite-blob": "azurite",
    "etcd": "etcd",
    "helm": "kubernetes-helm",
    "java": "openjdk",
    "kube-apiserver": "kubernetes-server",
    "kube-controller-manager": "kubernetes-server",
    "kube-scheduler": "kubernetes-server",
    "kubectl": "kubernetes-client",
    "node": "nodejs",
    "npm": "nodejs",
    "prometheus": "prometheus",
    "restic": "restic",
    "tofu": "opentofu",
    "weed": "seaweedfs",
}


def get_tool_path(name):
    """The path of a program, installed first if need be."""
    return get_package_prefix(PACKAGE_OF_PROGRAM[name]) / "bin" / name


def get_java_home():
    return get_package_prefix("openjdk") / "lib" / "jvm"


def get_package_prefix(package):
    """The directory of one package. Each has its own, so their dependencies cannot clash."""
    directory = TOOLS / f"{package}-{VERSIONS[package]}"
    installed = directory / ".installed"
    TOOLS.mkdir(exist_ok=True)
    with open(TOOLS / f"{package}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not installed.exists():
            print(f"installing {directory.name}", file=sys.stderr, flush=True)
            shutil.rmtree(directory, ignore_errors=True)
            # In a process of its own, because rattler's threads outlive the call.
            subprocess.run([sys.executable, __file__, "--into", directory, package], check=True)
            installed.touch()
    return directory


async def _install_from_conda_forge(package, directory):
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [f"{package} =={CONDA_VERSIONS[package]}"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, directory, show_progress=False)


def _install_from_npm(package, directory):
    npm = get_tool_path("npm")
    quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
    subprocess.run(
        [
            npm,
            "install",
            "--global",
            "--prefix",
            directory,
            "--ignore-scripts",
            *quiet,
            f"{package}@{VERSIONS[package]}",
        ],
        env=os.environ | {"PATH": f"{npm.parent}{os.pathsep}{os.environ['PATH']}"},
        check=True,
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--into", directory, package] if package in NPM_VERSIONS:
            _install_from_npm(package, directory)
        case ["--into", directory, package]:
            asyncio.run(_install_from_conda_forge(package, directory))
            os._exit(0)  # rattler's threads sometimes crash an interpreter that shuts down in the usual way.
        case packages:
            for package in packages or VERSIONS:
                get_package_prefix(package)
