"""Times loom beside F, make, Task and DVC, and prints Markdown. Arguments name the parts to run, such as `quick`.

F is the time that Python takes to import loom's libraries and define one model. M is make's time on the
same graph. Each figure is the best of several runs, since other work on the machine only ever adds time.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import calls
import psutil
from projects import chain, fan_out, repository, write_loom, write_peers
from tabulate import tabulate

LOOM = str(Path(sys.executable).with_name("loom"))
FLOOR = "import click, yaml, trio, jinja2.sandbox, pydantic\nclass A(pydantic.BaseModel): x: int"
QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
LONGEST_DVC_GRAPH = 200


def best(argv, cwd=None, *, times=7, before=None, code=0, env=None):
    taken = []
    for _ in range(times):
        if before:
            before()
        began = time.perf_counter()
        done = subprocess.run(argv, cwd=cwd, env=os.environ | (env or {}), check=False, **QUIET)
        taken.append(time.perf_counter() - began)
        if done.returncode != code:
            sys.exit(f"{argv} exited {done.returncode} in {cwd}")
    return min(taken)


def loom(folder, *arguments, **options):
    return best([LOOM, *arguments], folder, **options)


def peak_mib(folder, *arguments):
    """Of the largest process that loom waits for, itself included."""
    process = subprocess.Popen([LOOM, *arguments], cwd=folder, **QUIET)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    return usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def cpu_seconds(process):
    return sum(sum(one.cpu_times()[:2]) for one in (process, *process.children()))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("gave up waiting")
        time.sleep(0.002)


class Bench:
    def __init__(self, top):
        self.top = top
        self.floor = best([sys.executable, "-c", FLOOR], times=15)
        self.rows = []
        self.call_counts = []

    def row(self, work, seconds, f=None, m=0, make=None, most=None, peers=("", "")):
        most = most or (f and f * self.floor + m * (make or 0))
        rule = " + ".join(filter(None, (f and f"{f} F", m and f"{m} M")))
        target = f"{most:.3f}" + (f" ({rule})" if rule else "") if most else ""
        ratio = f"{seconds / most:.2f}" if most else ""
        self.rows.append(
            (work, f"{seconds:.3f}", f"{seconds / self.floor:.2f}", target, ratio, make and f"{make:.3f}", *peers)
        )
        print(self.rows[-1], file=sys.stderr)

    def note(self, work, figure, target=""):
        self.rows.append((work, figure, "", target, "", "", "", ""))
        print(self.rows[-1], file=sys.stderr)

    def peers(self, name, size, chained):
        folder = write_peers(self.top / f"peers-{name}", size, chained=chained)
        make, task, dvc = best(["make", "-j8"], folder), "", ""
        if shutil.which("task"):
            task = f"{best(['task', '-C', '8'], folder, times=3):.3f}"
        if shutil.which("dvc") and size <= LONGEST_DVC_GRAPH:
            best(["dvc", "init", "--no-scm"], folder, times=1)
            dvc = f"{best(['dvc', 'repro'], folder, times=1):.1f}"
        return make, (task, dvc)

    def quick(self):
        folder = write_loom(self.top / "quick", chain(9) | {"gate": {"needs": "s8", "approve": "Go?"}})
        complete = {"_LOOM_COMPLETE": "bash_complete", "COMP_WORDS": "loom logs s", "COMP_CWORD": "2"}
        loom(folder, "up", times=1, code=3)
        self.row("`--help`", loom(folder, "--help"), 0.4)
        self.row("`--version`", loom(folder, "--version"), 0.4)
        self.row("Completion of a stage's name", loom(folder, env=complete), 0.4)
        for command in ("status", "ps", "logs"):
            self.row(f"`{command}`", loom(folder, command), 0.6)
        self.row(
            "`approve`", loom(folder, "approve", before=lambda: loom(folder, "up", "--force", times=1, code=3)), 0.6
        )
        self.row("`validate`, 10 stages", loom(folder, "validate"), 1.1)

    def in_place(self):
        graphs = [("1 stage", 1, True), ("chain of 100", 100, True), ("chain of 1,000", 1000, True)]
        for name, size, chained in [*graphs, ("fan-out of 200", 200, False)]:
            folder = write_loom(self.top / f"in-place-{size}", chain(size) if chained else fan_out(size))
            make, peers = self.peers(size, size, chained)
            seconds = loom(folder, "up", "--force", times=5 if size < 1000 else 3)
            self.row(f"`up` in place, {name}", seconds, 1.3, 3.5, make, peers=peers)

    def worktrees(self):
        folder = repository(write_loom(self.top / "worktrees", chain(100, source=False)), 200)
        make = best(["make"], write_peers(self.top / "peers-worktrees", 100, chained=True))
        self.row("`up` in worktrees, chain of 100, 200 files", loom(folder, "up", "--force", times=5), 2, 12, make)
        self.row("`up` with nothing to do, 100 stages", loom(folder, "up"), 2)

    def large_repository(self):
        folder = repository(write_loom(self.top / "large", {}), 20_000)
        for name, script in (("reads", "echo {}"), ("writes a file", "echo $RANDOM > made-{}")):
            taken = []
            for length in (1, 11):
                stages = {f"s{n}": {"run": script.format(n), "needs": [f"s{n - 1}"][:n]} for n in range(length)}
                taken.append(loom(write_loom(folder, stages), "up", "--force", times=4))
            self.row(f"A stage that {name}, 20,000 files, warm pool", (taken[1] - taken[0]) / 10, most=0.1)

    def memory(self):
        for name, script in (
            ("many lines", "yes | head -c 200000000 || true"),
            ("one line", "head -c 200000000 /dev/zero"),
        ):
            folder = write_loom(self.top / "memory", {"big": {"run": script}, "next": {"needs": "big", "run": "true"}})
            self.note(f"Peak memory, 200 MB of output in {name}", f"{peak_mib(folder, 'up'):.0f} MiB", "70 MiB")
            shutil.rmtree(folder)

    def scale(self):
        for name, graph in (("stages", chain), ("items", fan_out)):
            for size in (1000, 10_000):
                folder, began = write_loom(self.top / f"scale-{name}-{size}", graph(size)), time.perf_counter()
                peak = peak_mib(folder, "up")
                self.note(f"`up`, {size:,} {name}", f"{time.perf_counter() - began:.1f}, {peak:.0f} MiB", "linear")
        folder = write_loom(self.top / "history", chain(10))
        loom(folder, "up", times=1)
        (run,) = (folder / ".loom" / "loom" / "runs").iterdir()
        self.row("`status`, 1 past run", loom(folder, "status"), 0.6)
        for number in range(1000):
            shutil.copytree(run, run.with_name(f"20000101-000000-{number:04x}"))
        self.row("`status`, 1,000 past runs", loom(folder, "status"), 0.6)

    def latency(self):
        mark = self.top / "mark"
        config = self.top / "home" / ".config" / "loom" / "config.yaml"
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(json.dumps({"clis": {"touch": {"command": ["touch", str(mark)]}}}))
        stages = {"gate": {"approve": "Go?"}, "next": {"needs": "gate", "run": ["touch", str(mark)]}}
        folder = repository(write_loom(self.top / "latency", stages), 200)

        def to_mark(*arguments):
            mark.unlink(missing_ok=True)
            began = time.perf_counter()
            with subprocess.Popen([LOOM, *arguments], cwd=folder, **QUIET):
                until(mark.exists)
                taken = time.perf_counter() - began
            time.sleep(0.5)
            return taken

        @contextlib.contextmanager
        def waiting():
            with subprocess.Popen([LOOM, "up", "--force", "--wait"], cwd=folder, **QUIET) as engine:
                time.sleep(1.5)
                yield psutil.Process(engine.pid)

        self.row(
            "From `dispatch` to the agent's start",
            min(to_mark("dispatch", "go", "--cli", "touch") for _ in range(7)),
            most=0.5,
        )
        taken = []
        for _ in range(5):
            with waiting():
                taken.append(to_mark("approve"))
        self.row("From `approve` to the next stage's start", min(taken), most=0.2)
        with waiting() as engine:
            before = cpu_seconds(engine)
            time.sleep(10)
            used = cpu_seconds(engine) - before
            to_mark("approve")
        self.note("CPU of a run that waits for 10 s", f"{used:.2f}", "none")
        config.unlink()

    def cluster(self):
        """On the cluster that loom starts, so the network costs nothing."""

        def on_ray(folder, stages):
            return write_loom(folder, {name: {**stage, "runs_on": "ray"} for name, stage in stages.items()})

        for files in (200, 20_000):
            folder, taken = repository(write_loom(self.top / f"cluster-{files}", {}), files), []
            for length in (1, 1, 11):
                stages = {f"s{n}": {"run": f"echo $RANDOM > {n}", "needs": [f"s{n - 1}"][:n]} for n in range(length)}
                taken.append(loom(on_ray(folder, stages), "up", "--force", times=3 if taken else 1))
            self.row(f"Ray, {files:,} files: first run of 1 stage", taken[0])
            self.row(f"Ray, {files:,} files: a later run of 1 stage", taken[1])
            self.row(f"Ray, {files:,} files: one more stage that writes", (taken[2] - taken[1]) / 10)
        folder = on_ray(self.top / "cluster-200", {"each": {"for_each": "range(50)", "run": "echo > {{ item }}"}})
        self.row("Ray, 200 files: fan-out of 50", loom(folder, "up", "--force", times=1))
        on_ray(folder, {"big": {"run": "head -c 200000000 /dev/zero"}})
        self.row("Ray, 200 files: a run of 1 stage with 200 MB of output", loom(folder, "up", times=1))

    def agent_calls(self):
        self.call_counts = list(calls.rows(self.top))

    def other_commands(self):
        # Not sooner: a child's peak memory starts from its parent's, and these would raise that above loom's.
        import trio
        from servers import mcp_times, page_times

        for size in (10, 1000):
            stages = chain(size, source=False) | {"edit": {"needs": f"s{size - 1}", "run": "echo x > made"}}
            folder = repository(write_loom(self.top / f"other-{size}", stages), size * 2)
            loom(folder, "up", times=1)
            for work, seconds in trio.run(mcp_times, LOOM, folder, dict(os.environ)).items():
                self.row(f"MCP {work}, {size:,} stages", seconds)
            for work, seconds in page_times(LOOM, folder).items():
                self.row(f"Page: {work}, {size:,} stages", seconds)
            exported, page = str(self.top / f"run-{size}.loom"), str(self.top / "report.html")
            commands = [("plan",), ("status",), ("show", "edit"), ("logs",), ("diff",), ("history",), ("graph",)]
            commands += [("report",), ("report", "--html", page), ("export", exported), ("apply",), ("check",)]
            for command in commands:
                words = " ".join(word for word in command if "/" not in word)
                self.row(f"`{words}`, {size:,} stages", loom(folder, *command, times=3))


def main():
    with tempfile.TemporaryDirectory(prefix="loom-bench-") as scratch:
        top = Path(scratch).resolve()
        for name in [name for name in os.environ if name.startswith(("RAY_", "XDG_", "GITHUB_", "PYTHON"))]:
            del os.environ[name]
        os.environ |= {"HOME": str(top / "home"), "DVC_NO_ANALYTICS": "1", "GIT_CEILING_DIRECTORIES": str(top)}
        bench = Bench(top)
        parts = ("quick", "in_place", "worktrees", "large_repository", "memory", "scale", "latency", "cluster")
        for part in sys.argv[1:] or (*parts, "other_commands", "agent_calls"):
            getattr(bench, part)()
    print(f"F = {bench.floor:.3f} s, on {os.cpu_count()} cores. Times are in seconds.\n")
    headers = ("Work", "loom", "loom / F", "Target", "loom / target", "make", "Task", "DVC")
    print(tabulate(bench.rows, headers, tablefmt="github", disable_numparse=True, missingval=""))
    if bench.call_counts:
        print("\n" + tabulate(bench.call_counts, ("Situation", "Agent calls", "Fewest needed"), tablefmt="github"))


if __name__ == "__main__":
    main()
