// VNNI, and AMX's tiles for steps of several tokens: Sapphire Rapids and later.
#include "../ops.h"

#ifdef CAN_BUILD_AMX
#define TARGET                                                                                     \
    __attribute__((                                                                                \
        target("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,fma,f16c,amx-tile,amx-int8")))
#define HAS_TILES
#include "vnni.h"

#include "../kernels/all.h"
const tier amx_tier = TIER("amx");
#endif
