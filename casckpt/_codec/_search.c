/* `has_match` of finiteness.py, as fast as memory can be read. */

#include "_common.h"

enum { PAGE = 4096, PAGES = 8, BLOCK_WORDS = PAGES * PAGE / 8 };

/* A word holds several elements, and `ones` has the lowest bit of each. Subtracting it sets a top bit that was clear
 * only in an element that was zero, or in one above such an element. So one loop serves every width. */
INLINE u64 matches_in(const u8 *at, u64 mask, u64 wanted, u64 ones) {
    u64 word;
    memcpy(&word, at, 8);
    word = (word & mask) ^ wanted;
    return (word - ones) & ~word;
}

/* Backwards, since the end of a chunk that was just hashed is still in the cache. And several pages at a time, since
 * the CPU fetches ahead within each page by itself. */
INLINE u64 search(const u8 *values, size_t words, u64 mask, u64 wanted, u64 ones) {
    u64 found = 0;
    for (; words >= BLOCK_WORDS; words -= BLOCK_WORDS) {
        const u8 *block = values + 8 * (words - BLOCK_WORDS);
        for (size_t i = 0; i < PAGE / 8; i++)
            for (size_t page = 0; page < PAGES; page++)
                found |= matches_in(block + page * PAGE + 8 * i, mask, wanted, ones);
    }
    for (size_t i = 0; i < words; i++) found |= matches_in(values + 8 * i, mask, wanted, ones);
    return found;
}

#ifdef WITH_AVX2
__attribute__((target("avx2"))) static u64 search_avx2(const u8 *values, size_t words, u64 mask, u64 wanted, u64 ones) {
    return search(values, words, mask, wanted, ones);
}
#endif

static int any_matches(const u8 *values, size_t size, int width, u64 mask, u64 wanted) {
    const u64 ones = width == 8 ? 1 : UINT64_MAX / (((u64)1 << 8 * width) - 1);
    mask *= ones;
    wanted *= ones;
    u64 found, last = ~wanted;
#ifdef WITH_AVX2
    if (__builtin_cpu_supports("avx2")) found = search_avx2(values, size / 8, mask, wanted, ones);
    else
#endif
        found = search(values, size / 8, mask, wanted, ones);
    /* The last word is filled up with elements that cannot match. */
    if (size % 8) memcpy(&last, values + size / 8 * 8, size % 8);
    found |= matches_in((const u8 *)&last, mask, wanted, ones);
    return (found & ones << (8 * width - 1)) != 0;
}

/* See _rounding.c for why this is declared here, and why only a memoryview is taken. */
PyAPI_FUNC(int) PyObject_AsReadBuffer(PyObject *, const void **, Py_ssize_t *);
#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#endif

static PyObject *has_match(PyObject *module, PyObject *args) {
    PyObject *view;
    const void *values;
    Py_ssize_t size;
    int width;
    unsigned long long mask, wanted;
    if (!PyArg_ParseTuple(args, "O!iKK", &PyMemoryView_Type, &view, &width, &mask, &wanted)
        || PyObject_AsReadBuffer(view, &values, &size))
        return NULL;
    if ((width != 1 && width != 2 && width != 4 && width != 8) || size % width || !mask)
        return PyErr_SetString(PyExc_ValueError, "unknown float layout or wrong buffer size"), NULL;
    /* Winning the GIL back can take milliseconds, far longer than a chunk does. */
    PyThreadState *released = size > 1 << 22 ? PyEval_SaveThread() : NULL;
    const int found = any_matches(values, (size_t)size, width, mask, wanted);
    if (released) PyEval_RestoreThread(released);
    return PyBool_FromLong(found);
}

static PyMethodDef methods[] = {
    {"has_match", has_match, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_search", .m_methods = methods};

PyMODINIT_FUNC PyInit__search(void) { return PyModuleDef_Init(&definition); }
