// How one KV head's keys and values lie in a page, and how they are stored there.
//
// Each layout lets a product's lanes load their columns with no shuffle: positions for the keys,
// and dimensions for the values. The quantized ones put four terms of a sum in each 32-bit word.
//
// f16  Keys [dimension][position], then values [position][dimension].
// q8   Keys [dimension / 4][position][4], then values [position / 4][dimension][4], as signed
//      bytes. Then a float scale for each key, and one for each value.
// q4   A byte holds a key's code and a value's, laid out as q8's keys are. Then the same scales.
#pragma once

INLINE uint8_t *head_in_page(const op *o, const step *s, size_t token, size_t page,
                             size_t kv_head) {
    uint8_t *start = s->pages[(size_t)s->first_pages[token] + page];
    return start + (o->layer * o->kv_heads + kv_head) * head_bytes(o);
}

INLINE size_t scales_offset(const op *o) {
    return head_bytes(o) - 2 * PAGE * sizeof(float);
}

INLINE vfloat clamped_to_half(vfloat x) {
    return -maximum(-maximum(x, splat(-65504)), splat(-65504));
}

// The Hadamard rotation of heads has its signs in the op's constants.
INLINE size_t head_block(const op *o) {
    return o->head_dim & -o->head_dim;
}

// Rotates a query, key or value, and returns its peak, which is 0 if it is tiny.
KERNEL float rotate_head(const op *o, const float *x, float *y) {
    vfloat peaks = {0};
    for (size_t i = 0; i < o->head_dim; i += LANES) store(y + i, clamped_to_half(load(x + i)));
    transform(y, o->constants, head_block(o), o->head_dim, y);
    for (size_t i = 0; i < o->head_dim; i += LANES) peaks = maximum(peaks, magnitude(load(y + i)));
    return largest_lane(floored(peaks));
}

INLINE void rotate_head_back(const op *o, float *x) {
    const float *signs = o->constants;
    transform(x, NULL, head_block(o), o->head_dim, x);
    for (size_t i = 0; i < o->head_dim; i += LANES) store(x + i, load(x + i) * load(signs + i));
}

// Rounds each x * factor to a whole number, and keeps its low byte.
INLINE void round_to_bytes(const float *restrict x, float factor, size_t count,
                           uint8_t *restrict bytes) {
    for (size_t i = 0; i < count; i++) {
        union {
            float value;
            uint32_t bits;
        } rounded = {x[i] * factor + ROUNDER};
        bytes[i] = (uint8_t)rounded.bits;
    }
}

// Rotates a head and rounds it to signed bytes. Returns their scale.
KERNEL float round_head(const op *o, const float *x, uint8_t *codes) {
    float rotated[MAX_HEAD], peak = rotate_head(o, x, rotated);
    round_to_bytes(rotated, peak ? 127 / peak : 0, o->head_dim, codes);
    return peak / 127;
}

// Rotates a head and finds which of 256 equal cells each value is in. Returns a cell's width.
KERNEL float find_cells(const op *o, const float *x, uint8_t *cells) {
    float rotated[MAX_HEAD], peak = rotate_head(o, x, rotated), factor = peak ? 128 / peak : 0;
    for (size_t i = 0; i < o->head_dim; i++) {
        int32_t cell = (int32_t)__builtin_fmaf(rotated[i], factor, 128);
        cells[i] = (uint8_t)(cell < 255 ? cell : 255);
    }
    return peak / 128;
}

INLINE void store_float_entry(const op *o, const float *key, const float *value, size_t kv_index,
                              half *keys) {
    const size_t size = o->head_dim;
    half rounded[MAX_HEAD], *values = keys + PAGE * size;
    for (size_t i = 0; i < size; i += LANES) {
        store_halves(rounded + i, clamped_to_half(load(key + i)));
        store_halves(values + kv_index * size + i, clamped_to_half(load(value + i)));
    }
    for (size_t i = 0; i < size; i++) keys[i * PAGE + kv_index] = rounded[i];
}

INLINE void store_quantized_entry(const op *o, const float *key, const float *value,
                                  size_t kv_index, uint8_t *head) {
    const size_t size = o->head_dim;
    float *scales = (float *)(head + scales_offset(o)) + kv_index;
    uint8_t key_codes[MAX_HEAD], value_codes[MAX_HEAD];
    if (o->kv_bits == 8) {
        scales[0] = round_head(o, key, key_codes);
        scales[PAGE] = round_head(o, value, value_codes);
        uint8_t *values = head + PAGE * size + kv_index / 4 * 4 * size + kv_index % 4;
        for (size_t i = 0; i < size; i++) values[4 * i] = value_codes[i];
    } else {
        scales[0] = find_cells(o, key, key_codes);
        scales[PAGE] = find_cells(o, value, value_codes);
        for (size_t i = 0; i < size; i++)
            key_codes[i] = (key_codes[i] & 0xF8) | value_codes[i] >> 5;
    }
    for (size_t i = 0; i < size; i += 4) memcpy(head + i * PAGE + 4 * kv_index, key_codes + i, 4);
}

// Rounds one token's key and value, and writes them at their index within the page.
INLINE void store_entry(const op *o, const float *key, const float *value, size_t kv_index,
                        uint8_t *head) {
    if (has_integer_attention(o))
        store_quantized_entry(o, key, value, kv_index, head);
    else
        store_float_entry(o, key, value, kv_index, (half *)head);
}

// Four words of four bytes.
typedef uint8_t square __attribute__((vector_size(16)));

INLINE square transposed(square bytes) {
#define BY_COLUMNS 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15
#ifdef __clang__
    return __builtin_shufflevector(bytes, bytes, BY_COLUMNS);
#else
    return __builtin_shuffle(bytes, (square){BY_COLUMNS});
#endif
}

// Expands q4's bytes into q8's keys and values. Each code becomes the middle of its cell.
KERNEL void unpack_q4(const uint8_t *bytes, size_t size, uint8_t *keys) {
    typedef uint16_t shorts __attribute__((vector_size(16))); // x86 cannot shift bytes.
    uint8_t *values = keys + PAGE * size;
    for (size_t i = 0; i < size; i += 4, bytes += 4 * PAGE, keys += 4 * PAGE) {
        UNROLL
        for (int at = 0; at < 4 * PAGE; at += WIDTH)
            store_bytes(keys + at, (load_bytes(bytes + at) & 0xF8) - 124);
        UNROLL
        for (size_t position = 0; position < PAGE; position += 4) {
            square codes;
            memcpy(&codes, bytes + 4 * position, sizeof codes);
            codes = (square)((shorts)(transposed(codes) & 7) << 5) - 112;
            memcpy(values + position * size + 4 * i, &codes, sizeof codes);
        }
    }
}
