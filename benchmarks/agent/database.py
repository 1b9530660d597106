"""Base backups of a PostgreSQL database that pgbench changes between them."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

GENERATIONS = 7
_SCALE = 25


def write_base_backups(transactions: int, target: Path) -> None:
    programs = Path(subprocess.check_output(["pg_config", "--bindir"], text=True).strip())
    # PostgreSQL refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as home:

        def run(program: str, *arguments: str, output: Path = Path(os.devnull)) -> None:
            with output.open("wb") as file:
                command, environment = [str(programs / program), *arguments], {"PGHOST": home}
                subprocess.run(command, stdout=file, env=environment, cwd=home, user=user, check=True)

        if user:
            shutil.chown(home, user)
        run("initdb", "--data-checksums", "--no-sync", "--auth=trust", "data")
        run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", f"-c listen_addresses= -k {home}")
        try:
            run("pgbench", "--initialize", "--quiet", f"--scale={_SCALE}", "postgres")
            for index in range(GENERATIONS):
                run("pgbench", "-n", f"--transactions={transactions}", f"--random-seed={index}", "postgres")
                run("pg_basebackup", "-D-", "-Ft", "-Xfetch", "-cfast", output=target / f"{index}.tar")
        finally:
            run("pg_ctl", "stop", "-D", "data", "-m", "immediate")
