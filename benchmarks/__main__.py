import argparse
import importlib

from benchmarks import SUITES, harness

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; all by default")
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    print(harness.describe_machine())
    for suite in suites:
        importlib.import_module(f"benchmarks.{suite}").main()
