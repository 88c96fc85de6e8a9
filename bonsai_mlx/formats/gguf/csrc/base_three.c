// PTQ1_0's blocks as the 2-bit codes of a ternary Matrix. base_three.py describes the layout.
//
// Method  A table spreads a byte's five digits over five 16-bit lanes. Neighbouring bytes hold
//         neighbouring weights, so the entries of eight bytes, shifted and joined, give two bytes
//         of codes for each digit.
// Threads The GIL is released, and nothing is shared but the table.
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum { BLOCK_BYTES = 28, CODE_BYTES = 32, DIGITS = 5 };

typedef uint16_t lanes __attribute__((vector_size(16)));

static lanes digits_of[256];

static inline lanes joined(const uint8_t *bytes, int count) {
    lanes codes = {0};
    for (int i = 0; i < count; i++) codes |= digits_of[bytes[i]] << 2 * i;
    return codes;
}

static void repack_block(const uint8_t *restrict block, uint8_t *restrict codes) {
    lanes a = joined(block, 8), b = joined(block + 8, 8); // The two halves of the first run.
    lanes second = joined(block + 16, 8), last = joined(block + 24, 2);
    lanes front = {a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
    // The last run has two bytes of four digits, so each digit gives half a byte of codes.
    uint16_t tail = (uint16_t)(last[0] | last[1] << 4 | last[2] << 8 | last[3] << 12);
    uint16_t fifth[2] = {a[4], b[4]};
    memcpy(codes, &front, 16);
    memcpy(codes + 16, fifth, 4);
    memcpy(codes + 20, &second, 10);
    memcpy(codes + 30, &tail, 2);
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
        for (unsigned place = 0, fraction = byte; place < DIGITS; place++) {
            digits_of[byte][place] = (uint16_t)(fraction * 3 >> 8);
            fraction = fraction * 3 & 255;
        }
    }
    return PyModule_Create(&definition);
}
