import subprocess
import sys


def run_with_prelude(prelude, *arguments):
    """Run the command line after the Python code `prelude`, which simulates a different host setup."""
    program = f"{prelude}\nfrom coldfold.cli.main import main\nmain()"
    return subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, timeout=120
    )
