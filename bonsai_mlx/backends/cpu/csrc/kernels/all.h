// Every kernel, compiled for the tier that includes this file.
#pragma once

#include "vector.h"
#include "panels.h"
#include "rows.h"
#include "hadamard.h"
#include "quantize.h"
#include "lookup.h"
#include "dots.h"
#include "batch.h"
#include "patterns.h"
#include "strips.h"
#ifdef HAS_TILES
#include "tiles.h"
#endif
#include "matmul.h"
#include "narrow.h"
#include "cache.h"
#include "rope.h"
#include "pages.h"
#include "attention.h"
#include "convolve.h"
#include "delta.h"
#include "softmax.h"

#define AS_KERNEL(name, kernel, ...) kernel,
#define TIER(name)                                                                                 \
    {                                                                                              \
        name, pack, {                                                                              \
            EACH_OP(AS_KERNEL)                                                                     \
        }                                                                                          \
    }
