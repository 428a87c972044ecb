"""Runs GPU suites for ci/test.sh, as many processes side by side as the machine holds. Each suite gets one log.

Usage: gpu_suites.py SUITE... [-- PYTEST ARGUMENTS]. GPU_LOGS moves the logs from outputs/gpu-suites. After GPU_SECONDS
it stops what still runs, and reports that.
"""

import contextlib
import dataclasses
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil
from gpu_jobs import ROOT, SUITES, Job

LOGS = Path(os.environ.get("GPU_LOGS", ROOT / "outputs" / "gpu-suites"))
OFFLINE = Path(sys.prefix, "offline").exists()
PYTEST = ["-m", "pytest", "-q", "-rfEsP", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
NOTHING_SELECTED = 5
GRACE = 240
"""Seconds beyond its usual time after which a process is stopped, and its logs are kept."""
BEGAN = time.monotonic()


def python_for(job: Job) -> tuple[str, list[str]]:
    """Its interpreter, and the folders that go first on its path."""
    if OFFLINE or not job.environment:
        latest = job.environment == "megatron-latest"
        return sys.executable, [f"{sysconfig.get_path('purelib')}/megatron-latest"] * latest
    return subprocess.check_output(["ci/env.sh", job.environment], text=True).strip() + "/bin/python", []


class Running:
    def __init__(self, suite: str, job: Job, extra: list[str], scratch: str, own_tmp: bool) -> None:
        self.suite, self.job, self.began = suite, job, time.monotonic()
        self._good_codes = (0, NOTHING_SELECTED) if extra else (0,)
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        python, path = python_for(job)
        # When its scheduler fails, SGLang kills pytest, and captured output would be lost with it.
        options = [f"--basetemp={self.folder}/tests", *["--capture=no"] * (job.environment == "sglang")]
        command = job.program or [python, *PYTEST, *options, *job.tests, *extra]
        # A trainer's start-up is the longest chain of work, so the others yield to it.
        before = ["ci/own_tmp.sh"] * own_tmp if job.uses_ray else ["nice"]
        variables = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "QUICKSTART_DIR": str(self.folder / "quickstart")}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*path, os.environ.get("PYTHONPATH")]))
        with (self.folder / "output").open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self.process = psutil.Popen([*before, "ci/loopback.sh", *command], env=os.environ | variables, **streams)
        self._descendants: set[psutil.Process] = set()

    def share_of_peak(self, seconds: float) -> float:
        """Of its RAM, within that time from now. A trainer spends its first minutes starting processes."""
        return 0.6 if self.job.uses_ray and time.monotonic() - self.began + seconds < 200 else 1

    def has_ended(self) -> bool:
        with contextlib.suppress(psutil.Error):
            self._descendants.update(self.process.children(recursive=True))
        return self.process.poll() is not None

    def hangs(self) -> bool:
        """A trainer waits for ever for an engine that has died."""
        return time.monotonic() - self.began > self.job.seconds + GRACE

    def finish(self) -> tuple[bool, str]:
        """Ends what is left of it, and logs it. Returns whether it passed, and its line in the summary."""
        ended = self.has_ended()
        for process in (self.process, *self._descendants):
            with contextlib.suppress(psutil.Error):
                process.kill()
        code, output = self.process.wait(), (self.folder / "output").read_text(errors="replace")
        passed = code in self._good_codes and all(re.search(pattern, output) for pattern in self.job.must_print)
        counts = re.findall(r"^(\d+ \w+.*) in [\d.]+s", output, re.M)[-1:]
        verdict = "ok" if passed else "FAILED" if ended else "STOPPED"
        line = f"{verdict:7} {time.monotonic() - self.began:4.0f} s  {self.job.name}  {''.join(counts)}"
        with (LOGS / f"{self.suite}.log").open("a") as log:
            print(f"\n######## {line}\n{output}", file=log)
            for own_log in [] if passed else self.folder.rglob("log.txt"):
                print(f"#### The end of {own_log}\n{own_log.read_text(errors='replace')[-60000:]}", file=log)
        causes = [] if passed else re.findall(r"^(?:E  +\S|FAILED |ERROR ).*", output, re.M) or output.splitlines()[-3:]
        return passed, "\n".join([line, *(f"          {cause[:160]}" for cause in causes[-4:])])


@dataclasses.dataclass
class Machine:
    """Memory is in GiB."""

    cores: int
    ram: float
    gpu: float
    several_rays: bool

    @classmethod
    def this(cls) -> "Machine":
        query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        gpu = int(subprocess.check_output(query, text=True).split()[0]) / 1024
        own_tmp = subprocess.run(["ci/own_tmp.sh", "test", "-d", ROOT], stderr=subprocess.DEVNULL).returncode == 0
        return cls(len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30, gpu, own_tmp)

    def has_room(self, job: Job, others: list[Running]) -> bool:
        jobs = [job, *(other.job for other in others)]
        shares = [1, *(other.share_of_peak(job.seconds) for other in others)]
        return not others or (
            len(jobs) <= self.cores + 2
            and sum(each.ram * share for each, share in zip(jobs, shares)) <= self.ram
            and sum(each.gpu for each in jobs) <= self.gpu  # in full, as a fast CPU gets trainers to their peak early
            and psutil.virtual_memory().available / 2**30 > job.ram + self.ram / 12
            and (self.several_rays or sum(each.uses_ray for each in jobs) <= 1)
        )


def run(suites: list[str], extra: list[str], scratch: str) -> dict[str, list[tuple[bool, str]]]:
    machine, deadline = Machine.this(), BEGAN + float(os.environ.get("GPU_SECONDS", "inf"))
    results: dict[str, list[tuple[bool, str]]] = {suite: [] for suite in suites}
    waiting = sorted(((suite, job) for suite in suites for job in SUITES[suite]), key=lambda item: -item[1].seconds)
    running: list[Running] = []

    def finish(started: Running) -> None:
        running.remove(started)
        passed, line = started.finish()
        results[started.suite].append((passed, line))
        print(f"{time.monotonic() - BEGAN:4.0f} s  {line}", flush=True)

    try:
        while (waiting or running) and time.monotonic() < deadline:
            for suite, job in list(waiting):
                if machine.has_room(job, running):
                    waiting.remove((suite, job))
                    running.append(Running(suite, job, extra, scratch, machine.several_rays))
            time.sleep(1)
            for started in [started for started in running if started.has_ended() or started.hangs()]:
                finish(started)
    finally:
        for started in list(running):
            finish(started)
    for suite, job in waiting:
        results[suite].append((False, f"NOT RUN  {job.name}"))
    return results


def main() -> int:
    cut = [*sys.argv, "--"].index("--")
    suites, extra = sys.argv[1:cut] or list(SUITES), sys.argv[cut + 1 :]
    os.chdir(ROOT)
    for folder in (LOGS, ROOT / "outputs"):
        folder.mkdir(parents=True, exist_ok=True)
    for suite in suites:
        (LOGS / f"{suite}.log").write_text("")
    with tempfile.TemporaryDirectory(dir=ROOT / "outputs", ignore_cleanup_errors=True) as scratch:
        results = run(suites, extra, scratch)
    print(f"\nThe logs are in {LOGS}")
    for suite, jobs in results.items():
        print(f"{suite:13} {sum(passed for passed, _ in jobs)} of {len(jobs)} processes passed")
        print(*(f"  {line.splitlines()[0]}\n" for passed, line in jobs if not passed), sep="", end="")
    return int(not all(passed for jobs in results.values() for passed, _ in jobs))


if __name__ == "__main__":
    sys.exit(main())
