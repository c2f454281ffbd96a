"""Run benchmark jobs against the installed peers: `python -m bench loo boot`, or `python -m bench` for all jobs."""

import argparse
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory

from bench import harness
from bench.harness import Job, Timing
from bench.jobs import JOBS
from bench.tables import format_header, format_row, format_seconds

MIN_TARGET_SECONDS = 0.02  # a faster warm call has no target, because users do not notice its latency
COLUMNS = ("Job", "Description", "Warm", "First call", "Peak", "Fastest peer", "Ratio", "Reference peer", "Target")


def print_timing(name: str, timing: Timing, remarks: str = "") -> None:
    warm, first = format_seconds(timing.warm_seconds), format_seconds(timing.first_seconds)
    print(f"  {name:<26}{warm:>10}{first:>10}{timing.peak_mb:>8.0f} MB  {remarks}", flush=True)


def time_peers(job: Job, jaxglm_timing: Timing, directory: Path) -> dict[str, float]:
    """Time and print each installed peer, and return the warm seconds of the comparable ones."""
    peer_seconds = {}
    for peer in job.peers:
        if not harness.find_interpreter(peer):
            print(f"  {peer.name:<26}not installed ({peer.package})")
            continue
        try:
            timing = harness.time_implementation(job, peer, directory)
        except RuntimeError as error:
            print(f"  {peer.name:<26}failed: {str(error).strip()[-300:]}")
            continue
        difference = harness.compute_relative_difference(jaxglm_timing.result, timing.result)
        remarks = [f"{timing.warm_seconds / jaxglm_timing.warm_seconds:.1f}x", f"difference {difference:.0e}"]
        if difference > peer.tolerance:
            remarks.append("RESULTS DIFFER")
        if peer.fraction < 1:
            remarks.append(f"scaled from {peer.fraction:.1%} of the loop")
        if peer.is_comparable:
            peer_seconds[peer.name] = timing.warm_seconds
        else:
            remarks.append("computes less than the job requires")
        print_timing(peer.name, timing, ", ".join(remarks))
    return peer_seconds


def format_comparison(job: Job, warm_seconds: float, peer_seconds: dict[str, float]) -> list[str]:
    """Return the last four `COLUMNS`. The target applies to `job.reference_peer`, or else to the fastest peer."""
    if not peer_seconds:
        return ["none", "", "", ""]
    ratios = {name: seconds / warm_seconds for name, seconds in peer_seconds.items()}
    fastest = min(ratios, key=ratios.__getitem__)
    ratio = ratios.get(job.reference_peer or fastest)
    reference = ""
    if job.reference_peer:
        reference = f"{job.reference_peer}, " + ("not measured" if ratio is None else f"{ratio:.1f}×")
    verdict = f"{job.target:.2g}×" + (", **missed**" if ratio is not None and ratio < job.target else "")
    return [
        f"{fastest}, {format_seconds(peer_seconds[fastest])}",
        f"{ratios[fastest]:.1f}×",
        reference,
        "none" if warm_seconds < MIN_TARGET_SECONDS else verdict,
    ]


def run_job(job: Job, include_peers: bool) -> str:
    """Print the timings of `job`, and return its row of the summary table."""
    print(f"\n{job.name}: {job.description}\n  {'':<26}{'warm':>10}{'first':>10}{'peak':>11}", flush=True)
    with TemporaryDirectory() as path:
        harness.save_data(job.create_data(), directory := Path(path))
        timing = harness.time_implementation(job, job.implementations["jaxglm"], directory)
        print_timing("jaxglm", timing)
        peer_seconds = time_peers(job, timing, directory) if include_peers else {}
    times = map(format_seconds, (timing.warm_seconds, timing.first_seconds))
    comparison = format_comparison(job, timing.warm_seconds, peer_seconds)
    return format_row([f"`{job.name}`", job.description, *times, f"{timing.peak_mb:.0f} MB", *comparison])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"job names or wildcards: {' '.join(JOBS)}")
    parser.add_argument("--alone", action="store_true", help="time jaxglm without the peers")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        job_name, implementation_name, directory = options.worker
        implementation = JOBS[job_name].implementations[implementation_name]
        assert not isinstance(implementation.code, str)
        harness.run_worker(implementation.code, implementation.package, Path(directory))
        return
    jobs = [job for job in JOBS.values() if any(fnmatch(job.name, pattern) for pattern in options.patterns)]
    if not jobs:
        parser.error(f"no job matches {' '.join(options.patterns)}; the jobs are {' '.join(JOBS)}")
    rows = [run_job(job, not options.alone) for job in jobs]
    print("", format_header(COLUMNS), *rows, sep="\n")


if __name__ == "__main__":
    main()
