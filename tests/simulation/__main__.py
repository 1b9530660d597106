"""Runs many seeds, or shows the trace of one: python -m tests.simulation --help"""

import argparse
import gc
import time
import traceback
from collections import Counter

from tests.simulation.model import InvariantViolation
from tests.simulation.scenario import Scenario, format_trace


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1, help="how many seeds")
    parser.add_argument("--trace", action="store_true", help="print every request and fault")
    options = parser.parse_args()
    event_counts, failure_count = Counter(), 0
    gc.freeze()
    for seed_count, seed in enumerate(range(options.first, options.first + options.count), 1):
        scenario = Scenario(seed)
        try:
            scenario.run()
        except InvariantViolation as error:
            failure_count += 1
            print(f"seed {seed}: {error}", flush=True)
            if options.trace:
                traceback.print_exception(error)
        if options.trace:
            print(format_trace(scenario.simulation.trace))
        event_counts += scenario.simulation.event_counts
        if seed_count % 100 == 0 or seed_count == options.count:
            print(
                f"{seed_count:,} seeds, {failure_count} failed, {time.process_time():.0f} s of CPU",
                flush=True,
            )
    print(", ".join(f"{event}: {count:,}" for event, count in sorted(event_counts.items())))
    raise SystemExit(failure_count > 0)


if __name__ == "__main__":
    main()
