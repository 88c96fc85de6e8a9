"""What depends on the operating system: cores, memory, limits and usual folders."""

import ctypes
import fcntl
import math
import os
import platform
import resource
import subprocess
import sys
import termios
from functools import cache
from pathlib import Path

from bonsai_mlx.base.checks import check_number

_MAX_THREADS = 1024
_M_ARENA_MAX = -8  # From glibc's malloc.h.
_CPUS, _CGROUP = Path("/sys/devices/system/cpu"), Path("/sys/fs/cgroup")


def _read(path: Path) -> str:
    """Return the text of a kernel's file, or "" if this system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def is_mac() -> bool:
    return sys.platform == "darwin"


def is_linux() -> bool:
    return sys.platform == "linux"


@cache
def sysctl(name: str) -> str:
    """Return a macOS system value, or "" if there is none."""
    if not is_mac():
        return ""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def thread_count(asked: int | None) -> int:
    """Return the number of threads that a user asked for, or by default one for each fast core."""
    if asked is None:
        return performance_cores()
    return check_number("threads", asked, int, 1, _MAX_THREADS)


def usable_cpus() -> int:
    """Count the logical CPUs that this process may run on, fast and slow alike."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def performance_cores() -> int:
    """Count the fast physical cores that this process may use. Slow ones only make others wait."""
    if sys.platform == "linux":
        return _linux_cores(os.sched_getaffinity(0), _CPUS, _CGROUP)
    import psutil  # Slow to import. It cannot tell fast cores from slow, so it is the last resort.

    return _mac_cores() or psutil.cpu_count(logical=False) or 1


def _mac_cores() -> int:
    """Count a Mac's fast cores. An M5 Pro has two fast levels, "Super" and "Performance"."""
    levels = (f"hw.perflevel{n}" for n in range(int(sysctl("hw.nperflevels") or 0)))
    fast = [level for level in levels if sysctl(f"{level}.name") != "Efficiency"]
    return sum(int(sysctl(f"{level}.physicalcpu") or 0) for level in fast or ["hw"])


def _linux_cores(allowed: set[int], cpus: Path, cgroup: Path) -> int:
    """Count the fast physical cores among the `allowed` CPUs, up to the container's CPU quota."""
    # Intel lists its efficiency cores; Arm gives each core a capacity.
    efficient = _cpu_list(_read(cpus.parent.parent / "cpu_atom/cpus"))
    fast = allowed if allowed <= efficient else allowed - efficient
    capacity = {cpu: int(_read(cpus / f"cpu{cpu}/cpu_capacity") or 1) for cpu in fast}
    fast = {cpu for cpu in fast if 2 * capacity[cpu] > max(capacity.values())}
    cores = len({_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast})

    quota, _, period = _read(cgroup / "cpu.max").partition(" ")
    quota = quota or _read(cgroup / "cpu/cpu.cfs_quota_us")
    period = period or _read(cgroup / "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores


def _cpu_list(text: str) -> set[int]:
    """Parse the kernel's spelling of a set of CPUs, such as "0-3,8"."""
    ranges = (part.split("-") for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def memory() -> int:
    """Bytes of memory in the machine, or in the container if that has less."""
    import psutil

    limits = (_read(_CGROUP / name) for name in ("memory.max", "memory/memory.limit_in_bytes"))
    physical = psutil.virtual_memory().total
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if is_mac() else 1024)


def open_file_limit() -> int:
    """How many files and sockets this process may have open. Negative if there is no limit."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def has_unread_bytes(descriptor: int) -> bool:
    """Whether a pipe holds data. Raises OSError for a device such as /dev/null."""
    return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def trim_heap() -> None:
    """Have glibc give freed memory back. Loading a large model leaves it tens of megabytes."""
    if trim := getattr(_libc(), "malloc_trim", None):
        trim(0)


def use_one_heap() -> None:
    """Have glibc give new threads no heaps of their own, whose free ends `trim_heap` would miss."""
    if is_linux() and (set_option := getattr(_libc(), "mallopt", None)):
        set_option(_M_ARENA_MAX, 1)


def processor() -> str:
    models = (line for line in _read(Path("/proc/cpuinfo")).splitlines() if "model name" in line)
    name = sysctl("machdep.cpu.brand_string") or next(models, "").partition(": ")[2]
    return name or os.uname().machine


def is_apple_silicon() -> bool:
    return is_mac() and platform.machine() == "arm64"


def macos_version() -> int:
    """The major version of macOS, or 0 on another system."""
    return int(platform.mac_ver()[0].partition(".")[0] or 0)


def under_rosetta() -> bool:
    """Whether this is an x86 Python, emulated on Apple Silicon."""
    return os.uname().machine == "x86_64" and sysctl("hw.optional.arm64") == "1"


def cache_folder() -> Path:
    usual = "~/Library/Caches" if is_mac() else "~/.cache"
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual)
    return Path(os.environ.get("BONSAI_CACHE") or f"{base}/bonsai-mlx")


def install_hint(*packages: str) -> str:
    """How to add packages to this Python. A uv tool's environment has no pip."""
    quoted = [f"'{package}'" for package in packages]
    if Path(sys.prefix, "uv-receipt.toml").exists():
        return f"Run `uv tool install` again, with `--with {' --with '.join(quoted)}`."
    return f"Install it with `{sys.executable} -m pip install {' '.join(quoted)}`."
