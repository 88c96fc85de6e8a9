"""Seeded random kernels, in C that both Clang for Vulkan and the host's compiler take."""

import ctypes
import subprocess
from random import Random

import numpy as np

THREADS = 64
# How widely threads agree on the way that they take. Barriers and shuffles need that agreement.
THREADGROUP, SIMD_GROUP, THREAD = range(3)
_STATE = "gsa"  # For each of those, a variable that all of the agreeing threads have alike.

_PROLOGUE = """
uint g = x[0], s = x[1 + tid / 32], a = x[3 + tid], b = tid, own[8];
for (uint i = 0; i < 8; i++) own[i] = a + i;
#define RETURN { y[tid] = a ^ b * 3 ^ g * 5 ^ s * 7 ^ own[a % 8]; return; }
"""
_ARITHMETIC = [
    "a = a * {odd} + b;",
    "b ^= a >> {shift};",
    "{{ uint t = a; a = b; b = t + {odd}; }}",
    "a += (uint)((int)b >> {shift}) + (uint)(signed char)a;",
    "b += (uint)((int)a / (int)(b % 99 + 1)) - (uint)((int)b % (int)(a % 77 + 1));",
    "a ^= (uint)((unsigned long long)a * (b | {odd}) >> 29);",
    "b += (int)a < (int)b ? a % {odd} : (unsigned short)(a * b);",
    "a = (a << {shift} | a >> (32 - {shift})) + __builtin_popcount(b);",
    "b += (uint)(int)((float)(short)a * 0.37f + (float)(b % 999));",
    "own[a % 8] += b; a += own[b % 8];",
    "((unsigned char *)own)[a % 32] = b; b += ((short *)own)[a / 32 % 16];",
]
_SHARING = (
    "((unsigned char *)shared)[tid] = a; shared[16 + tid] = b; BARRIER; "
    "a += shared[(a + {odd}) % (16 + THREADS)]; BARRIER;"
)

_FOR_VULKAN = """
#define BARRIER threadgroup_barrier(mem_flags::mem_threadgroup)
#define SHUFFLE(x, mask) simd_shuffle_xor(x, mask)
template <int THREADS>
[[kernel]] void kernel(const device uint32_t *x, device uint32_t *y,
                       uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
threadgroup uint shared[16 + THREADS];
uint tid = thread_index_in_threadgroup;
BODY
}
"""
# Each of the GPU's threads is a thread of the host.
_FOR_HOST = """
#include <pthread.h>
typedef unsigned uint;
static uint *x, *y, shared[16 + THREADS], posted[THREADS];
static pthread_barrier_t all, simd[THREADS / 32];
#define BARRIER pthread_barrier_wait(&all)
#define SHUFFLE(x, mask) shuffle(x, mask, tid)

static uint shuffle(uint value, uint mask, uint tid) {
    posted[tid] = value;
    pthread_barrier_wait(simd + tid / 32);
    value = posted[tid ^ mask];
    pthread_barrier_wait(simd + tid / 32);
    return value;
}

static void kernel(uint tid) { BODY }

static void *start(void *tid) { kernel((unsigned long)tid); return 0; }

void run(uint *input, uint *output) {
    pthread_t threads[THREADS];
    x = input, y = output;
    pthread_barrier_init(&all, 0, THREADS);
    for (int n = 0; n < THREADS / 32; n++) pthread_barrier_init(simd + n, 0, 32);
    for (long n = 0; n < THREADS; n++) pthread_create(threads + n, 0, start, (void *)n);
    for (int n = 0; n < THREADS; n++) pthread_join(threads[n], 0);
}
"""


class RandomKernel:
    """Nested ifs, switches and loops, with early exits, barriers and shuffles among arithmetic."""

    def __init__(self, seed):
        self._rng, self._loops = Random(seed), 0
        # A thread may return only if all do that it would later meet, so agreement only narrows.
        parts = [self._block(level, 4, [(None, level)]) for level in (0, 0, 1, 1, 2)]
        self.body = f"{_PROLOGUE}{''.join(parts)} RETURN"

    def for_vulkan(self):
        return _FOR_VULKAN.replace("BODY", self.body)

    def on_host(self, folder):
        """Return a function from the input to the output."""
        library, text = folder / f"{id(self)}.so", _FOR_HOST.replace("BODY", self.body)
        flags = f"-x c -O0 -w -ffp-contract=off -DTHREADS={THREADS} -pthread -shared -fPIC - -o"
        subprocess.run(["cc", *flags.split(), library], input=text, text=True, check=True)

        def run(x):
            y = np.zeros(THREADS, np.uint32)
            ctypes.CDLL(library).run(x.ctypes, y.ctypes)
            return y

        return run

    def _block(self, level, depth, exits):
        """`exits` has each enclosing loop's number and level. The kernel itself has no number."""
        count = self._rng.randint(2, 3)
        return "{\n" + "\n".join(self._statement(level, depth, exits) for _ in range(count)) + "}\n"

    def _statement(self, level, depth, exits):
        rng = self._rng
        kind = rng.choice(
            ["work", "meet", "exit"] + (["if", "switch", "loop", "loop"] if depth else [])
        )
        numbers = {"odd": rng.randrange(3, 9999, 2), "shift": rng.randint(1, 31)}
        inner = max(level, rng.choice([THREADGROUP, THREADGROUP, SIMD_GROUP, THREAD]))
        chance = f"({_STATE[inner]} * {numbers['odd']}u >> 20)"
        step = f"{_STATE[level]} = {_STATE[level]} * 1664525 + {numbers['odd']};"
        if kind == "if":
            then, otherwise = (self._block(inner, depth - 1, exits) for _ in range(2))
            return f"if ({chance} % 3) {then}" + rng.choice(["", f"else {otherwise}"])
        if kind == "switch":
            first, second = (self._block(inner, depth // 2, exits) for _ in range(2))
            cases = f"case 0: case 3: {first} case 1: {second} break; default: b++;"
            return f"switch ({chance} % 5) {{ {cases} }}"
        if kind == "loop":
            self._loops = n = self._loops + 1
            body = self._block(inner, depth - 1, [*exits, (n, inner)])
            head = f"for (uint i{n} = {chance} % 4; i{n} > 0; i{n}--)"
            return f"{head} {{ b += i{n}; {body} next{n}:; }} done{n}:;"
        if kind == "exit" and (allowed := [n for n, agreed in exits if agreed == level]):
            n = rng.choice(allowed)
            leave = f"goto {rng.choice(['next', 'done'])}{n};" if n else "RETURN"
            return f"{step} if (({_STATE[level]} >> 20) % {3 if n else 13} == 0) {leave}"
        if kind == "meet" and level == THREADGROUP and rng.random() < 0.6:
            return _SHARING.format(**numbers)
        if kind == "meet" and level <= SIMD_GROUP:
            return f"a += SHUFFLE(a ^ b, {rng.choice([1, 5, 8, 16, 27])});"
        return step + rng.choice(_ARITHMETIC).format(**numbers)
