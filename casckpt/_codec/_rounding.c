/* The rounding of rounding.py, byte for byte, but fast. That file explains it. */

#include "_common.h"

enum { TILE = 4096, INFINITY_BITS = 0x7F800000, NAN_BITS = 0x7FC00000 };

/* A bfloat16 is the upper half of a float32. */
INLINE u32 load_as_float32(const u8 *values, size_t i, const int width) {
    u16 half;
    u32 word;
    if (width == 2) return memcpy(&half, values + 2 * i, 2), (u32)half << 16;
    return memcpy(&word, values + 4 * i, 4), word;
}

INLINE u32 scrambled(u32 word) {
    word = (word ^ word >> 16) * 0x85EBCA6Bu;
    return (word ^ word >> 13) * 0xC2B2AE35u;
}

INLINE u32 seed_of(const u8 *tile, size_t n, const int width) {
    u32 seed = 0;
    for (u32 i = 0; i < (u32)n; i++) {
        const u32 word = load_as_float32(tile, i, width);
        seed += (word ^ word >> 16) * (2 * i + 1);
    }
    return scrambled(seed);
}

INLINE void round_tiles(const u8 *values, size_t count, const int width, int bits, u8 *out) {
    const u32 step = (u32)1 << (23 - bits), largest = INFINITY_BITS - step;
    for (size_t done = 0; done < count; done += TILE) {
        const size_t n = count - done < TILE ? count - done : TILE;
        const u8 *tile = values + done * width;
        u32 counter = seed_of(tile, n, width);
        for (size_t i = 0; i < n; i++, counter++) {
            const u32 word = load_as_float32(tile, i, width);
            const int32_t magnitude = (int32_t)(word & 0x7FFFFFFF);
            u32 rounded = ((u32)magnitude + (scrambled(counter) >> (9 + bits))) & (0 - step);
            rounded = rounded < step ? step : rounded;
            rounded = rounded > largest ? largest : rounded;
            rounded = magnitude == 0 || magnitude == INFINITY_BITS ? (u32)magnitude : rounded;
            rounded = magnitude > INFINITY_BITS ? NAN_BITS : rounded;
            const u16 half = (u16)((rounded | (word & 0x80000000u)) >> 16);
            memcpy(out + 2 * (done + i), &half, 2);
        }
    }
}

INLINE void run(const u8 *values, size_t count, int width, int bits, u8 *out) {
    if (width == 2) round_tiles(values, count, 2, bits, out);
    else round_tiles(values, count, 4, bits, out);
}

#ifdef WITH_AVX2
__attribute__((target("avx2"))) static void run_avx2(const u8 *values, size_t count, int width, int bits, u8 *out) {
    run(values, count, width, bits, out);
}
#endif

static void run_best(const u8 *values, size_t count, int width, int bits, u8 *out) {
#ifdef WITH_AVX2
    if (__builtin_cpu_supports("avx2")) run_avx2(values, count, width, bits, out);
    else
#endif
        run(values, count, width, bits, out);
}

/* Py_buffer joined the limited API only in 3.11. This one is in the stable ABI, though newer headers omit it.
 * It locks nothing, so only a memoryview is taken, which holds its own lock. */
PyAPI_FUNC(int) PyObject_AsReadBuffer(PyObject *, const void **, Py_ssize_t *);
#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#endif

static PyObject *round_floats(PyObject *module, PyObject *args) {
    PyObject *view, *result;
    const void *values;
    Py_ssize_t size;
    int width, bits;
    if (!PyArg_ParseTuple(args, "O!ii", &PyMemoryView_Type, &view, &width, &bits)
        || PyObject_AsReadBuffer(view, &values, &size))
        return NULL;
    if ((width != 2 && width != 4) || size % width || bits < 0 || bits > 7)
        return PyErr_SetString(PyExc_ValueError, "unknown float layout or wrong buffer size"), NULL;
    if (!(result = PyBytes_FromStringAndSize(NULL, size / width * 2))) return NULL;
    u8 *out = (u8 *)PyBytes_AsString(result);
    /* Winning the GIL back can take milliseconds, far longer than a small tensor does. */
    PyThreadState *released = size >= 1 << 16 ? PyEval_SaveThread() : NULL;
    run_best(values, (size_t)(size / width), width, bits, out);
    if (released) PyEval_RestoreThread(released);
    return result;
}

static PyMethodDef methods[] = {
    {"round_floats", round_floats, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_rounding", .m_methods = methods};

PyMODINIT_FUNC PyInit__rounding(void) { return PyModuleDef_Init(&definition); }
