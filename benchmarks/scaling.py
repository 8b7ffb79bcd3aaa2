"""How well `Cluster.resized` predicts published nccl-tests runs that it has not seen.

    python benchmarks/scaling.py LOGS

LOGS holds azure_a100_ib/ and abci_a100_ib/, each with one log for each world size; docs/clusters.md says where they
were published. Each series is cut off after 16, 32 and 64 ranks, and predicted at two and four times as many. Errors
are over the measured sizes from 1 to 256 MiB, and a positive bias is a prediction that is too long.
"""

import argparse
from pathlib import Path
from statistics import mean

import ddpsim
from ddpsim.units import MIB

SERIES = {"Azure": "azure_a100_ib", "ABCI": "abci_a100_ib"}
OUTLIER = ("ABCI", 64)
"""This run took 1.7 times as long as the one on 128 ranks. It is shown, but nothing is predicted from it."""


def report(name: str, folder: Path) -> None:
    logs = {ddpsim.Cluster.load(path).world_size: path for path in folder.iterdir()}
    for fitted_up_to in (16, 32, 64):
        if (name, fitted_up_to) == OUTLIER:
            continue
        fitted = ddpsim.Cluster.load(*(path for ranks, path in logs.items() if ranks <= fitted_up_to))
        for ranks in sorted(logs.keys() & {2 * fitted_up_to, 4 * fitted_up_to}):
            predicted, points = fitted.resized(ranks), ddpsim.Cluster.load(logs[ranks]).all_reduce.points
            errors = [predicted.all_reduce_s(size) / s - 1 for size, s in points if MIB <= size <= 256 * MIB]
            print(
                f"{name}, up to {fitted_up_to} ranks -> {ranks}: mean {mean(map(abs, errors)):.1%}, "
                f"worst {max(map(abs, errors)):.1%}, bias {mean(errors):+.1%}, "
                f"stated uncertainty {predicted.uncertainty:.0%}" + " (an outlier)" * ((name, ranks) == OUTLIER)
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", type=Path)
    logs_folder = parser.parse_args().logs
    for series, subfolder in SERIES.items():
        report(series, logs_folder / subfolder)
