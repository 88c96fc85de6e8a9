// Every kernel, compiled for the tier that includes this file.
#pragma once

#include "vector.h"
#include "bands.h"
#include "matmul/panels.h"
#include "rows.h"
#include "hadamard.h"
#include "matmul/quantize.h"
#include "matmul/lookup.h"
#include "matmul/pairs.h"
#include "matmul/dots.h"
#include "matmul/batch.h"
#include "matmul/unpacked.h"
#include "matmul/patterns.h"
#include "matmul/strips.h"
#ifdef HAS_TILES
#include "matmul/tiles.h"
#endif
#include "matmul/matmul.h"
#include "matmul/narrow.h"
#include "attention/cache.h"
#include "attention/rope.h"
#include "attention/byte_product.h"
#ifdef HAS_TILES
#include "attention/byte_tiles.h"
#endif
#include "attention/page_softmax.h"
#include "attention/float_pages.h"
#include "attention/integer_pages.h"
#include "attention/attention.h"
#include "attention/encoder.h"
#include "deltanet/convolve.h"
#include "deltanet/delta.h"
#include "attention/softmax.h"

#define AS_KERNEL(name, kernel, ...) kernel,
#define TIER(name)                                                                                 \
    {                                                                                              \
        name, pack, {                                                                              \
            EACH_OP(AS_KERNEL)                                                                     \
        }                                                                                          \
    }
