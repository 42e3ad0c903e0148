"""Searches for inputs on which `precision="auto"` breaks its promise, and exits with 1 if it finds one.

    python -m scripts.precision_search [--cases 10000] [--seed 0] [SETTING ...]

It needs a GPU to be quick. Each setting prints its worst case, whose seed and traits `tests/support/traits.py` builds.
"""

import argparse
import functools
import sys

from scripts.device import DEVICE
from tests.support.search import Setting, climb, measure, of_kind

POPULATION = 50
SETTINGS = {  # on sm90 the long ones run on the Hopper kernels
    "plain": Setting(512, 512),
    "short": Setting(48, 48),
    "causal": Setting(512, 512, window=(None, 0)),
    "window": Setting(512, 512, window=(4, 4)),
    "bias": Setting(512, 512, bias=True),
    "short-bias": Setting(48, 48, bias=True),
    "tangents": Setting(96, 96, bias=True, tangents=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="SETTING", help=f"default: {', '.join(SETTINGS)}")
    parser.add_argument("--cases", type=int, default=10_000, help="over all settings")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.settings) - set(SETTINGS):
        parser.error(f"SETTING: expected one of {', '.join(SETTINGS)}, got {', '.join(unknown)}")
    names = args.settings or list(SETTINGS)
    generations = max(-(-args.cases // (len(names) * POPULATION)), 1)
    breached = False
    for name in names:
        findings = climb(functools.partial(measure, device=DEVICE), SETTINGS[name], args.seed, generations, POPULATION)
        for hard, label in ((False, name), (True, f"{name}, hard for fp32 too")):
            if found := of_kind(findings, hard):
                breaches = sum(finding.share > 1 for finding in found)
                print(f"{label}: {breaches} breaches in {len(found)} cases. Worst: {found[0]}", flush=True)
                breached |= breaches > 0
    sys.exit(breached)


if __name__ == "__main__":
    main()
