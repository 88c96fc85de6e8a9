// PTQ1_0's blocks as the 2-bit codes of a ternary Matrix. base_three.py describes the layout.
//
// Method  A table spreads a byte's five digits over the five low bytes of a word. Four neighbouring
//         bytes hold four neighbouring weights, so their words, shifted and joined, give one byte
//         of codes for each digit.
// Threads The GIL is released, and nothing is shared but the table.
#include <Python.h>
#include <stdint.h>

enum { BLOCK_BYTES = 28, CODE_BYTES = 32, DIGITS = 5 };

static uint64_t digits_of[256];

static uint64_t joined(const uint8_t *bytes) {
    return digits_of[bytes[0]] | digits_of[bytes[1]] << 2 | digits_of[bytes[2]] << 4 |
           digits_of[bytes[3]] << 6;
}

// A run of `width` bytes, each with five digits.
static inline void repack_run(const uint8_t *restrict bytes, int width, uint8_t *restrict codes) {
    for (int four = 0; four < width / 4; four++) {
        uint64_t word = joined(bytes + 4 * four);
        for (int place = 0; place < DIGITS; place++)
            codes[place * width / 4 + four] = (uint8_t)(word >> 8 * place);
    }
}

static void repack_block(const uint8_t *restrict block, uint8_t *restrict codes) {
    repack_run(block, 16, codes);
    repack_run(block + 16, 8, codes + 20);
    // The last run has two bytes of four digits, so each digit gives half a byte of codes.
    uint64_t halves = digits_of[block[24]] | digits_of[block[25]] << 2;
    codes[30] = (uint8_t)(halves | halves >> 4);
    codes[31] = (uint8_t)(halves >> 16 | halves >> 20);
}

static PyObject *to_two_bits(PyObject *module, PyObject *args) {
    Py_buffer blocks, codes;
    if (!PyArg_ParseTuple(args, "y*w*", &blocks, &codes)) return NULL;
    Py_ssize_t count = blocks.len / BLOCK_BYTES;
    int fits = blocks.len % BLOCK_BYTES == 0 && codes.len == count * CODE_BYTES;
    if (fits) {
        const uint8_t *from = blocks.buf;
        uint8_t *to = codes.buf;
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t n = 0; n < count; n++)
            repack_block(from + n * BLOCK_BYTES, to + n * CODE_BYTES);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&blocks);
    PyBuffer_Release(&codes);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the codes do not match the blocks in size");
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"to_two_bits", to_two_bits, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__base_three(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_base_three", .m_methods = functions};
    for (unsigned byte = 0; byte < 256; byte++) {
        uint64_t word = 0;
        for (unsigned place = 0, fraction = byte; place < DIGITS; place++) {
            word |= (uint64_t)(fraction * 3 >> 8) << 8 * place;
            fraction = fraction * 3 & 255;
        }
        digits_of[byte] = word;
    }
    return PyModule_Create(&definition);
}
