"""The control protocol at 16, 128 and 1,024 simulated ranks, which share one GIL."""

import contextlib
import resource
import statistics

from measuring import heading, row, show, sized  # isort: skip

from simulation import Simulation


def main() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 20_000), most))
    heading("Ranks", "Requests for each rank and stage", "A stage", "Spreading a failure")
    for size in (16, 128, 1024)[: sized(3, 1)]:
        with contextlib.closing(Simulation(size)) as simulation:
            simulation.stages(1)
            seconds, requests = simulation.stages(5)
            spread = statistics.median(simulation.spread() for _ in range(3))
        row(f"{size:,}", f"{requests:.1f}", show(seconds), show(spread))


if __name__ == "__main__":
    main()
