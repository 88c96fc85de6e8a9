"""What this machine offers the process: cores and memory."""

import ctypes
import math
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from bonsai_mlx.base.checks import check_number

_MAX_THREADS = 1024
_CPUS, _CGROUP = Path("/sys/devices/system/cpu"), Path("/sys/fs/cgroup")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


@cache
def sysctl(name: str) -> str:
    """Return a macOS system value, or "" if there is none."""
    if sys.platform != "darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def thread_count(asked: int | None) -> int:
    if asked is None:
        return performance_cores()
    return check_number("threads", asked, int, 1, _MAX_THREADS)


def performance_cores() -> int:
    """Count the fast physical cores that this process may use. Slow ones only make others wait."""
    if sys.platform == "linux":
        return _linux_cores(os.sched_getaffinity(0), _CPUS, _CGROUP)
    return _mac_cores() or os.cpu_count() or 1


def _mac_cores() -> int:
    """An M5 Pro has two fast levels, "Super" and "Performance"."""
    levels = (f"hw.perflevel{n}" for n in range(int(sysctl("hw.nperflevels") or 0)))
    fast = [level for level in levels if sysctl(f"{level}.name") != "Efficiency"]
    return sum(int(sysctl(f"{level}.physicalcpu") or 0) for level in fast or ["hw"])


def _linux_cores(allowed: set[int], cpus: Path, cgroup: Path) -> int:
    # Intel lists its efficiency cores; Arm gives each core a capacity.
    fast = allowed - _cpu_list(_read(cpus.parent.parent / "cpu_atom/cpus")) or allowed
    capacity = {cpu: int(_read(cpus / f"cpu{cpu}/cpu_capacity") or 1) for cpu in fast}
    fast = {cpu for cpu in fast if 2 * capacity[cpu] > max(capacity.values())}
    cores = len({_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast})

    quota, _, period = _read(cgroup / "cpu.max").partition(" ")
    quota = quota or _read(cgroup / "cpu/cpu.cfs_quota_us")
    period = period or _read(cgroup / "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores


def _cpu_list(text: str) -> set[int]:
    ranges = (part.split("-") for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def memory() -> int:
    """Bytes of memory in the machine, or in the container if that has less."""
    limits = (_read(_CGROUP / name) for name in ("memory.max", "memory/memory.limit_in_bytes"))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def trim_heap() -> None:
    """Have glibc give freed memory back. Loading a large model leaves it tens of megabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def processor() -> str:
    models = (line for line in _read(Path("/proc/cpuinfo")).splitlines() if "model name" in line)
    name = sysctl("machdep.cpu.brand_string") or next(models, "").partition(": ")[2]
    return name or os.uname().machine


def under_rosetta() -> bool:
    return os.uname().machine == "x86_64" and sysctl("hw.optional.arm64") == "1"


def cache_folder() -> Path:
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual)
    return Path(os.environ.get("BONSAI_CACHE") or f"{base}/bonsai-mlx")


def install_hint(*packages: str) -> str:
    """How to add packages to this Python. A uv tool's environment has no pip."""
    quoted = [f"'{package}'" for package in packages]
    if Path(sys.prefix, "uv-receipt.toml").exists():
        return f"Run `uv tool install` again, with `--with {' --with '.join(quoted)}`."
    return f"Install it with `{sys.executable} -m pip install {' '.join(quoted)}`."
