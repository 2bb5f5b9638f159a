/* The codec's work in C. docs/contributing/codec.md has the encodings; transforms.py and steps.py do them in numpy.
 *
 * The loops are plain C over tiles that fit the L1 cache, written so that the compiler vectorises them.
 * The common encodings are done whole, many chunks to a call. For the rest, Python calls one transform at a time. */

#include "_common.h"
#include "_job.h"

#include "_checksum.h"
#include "_deltas.h"
#include "_huffman.h"
#include "_planes.h"
#include "_rounding.h"
#include "_search.h"
#include "_steps.h"

#include "_frames.h"

/* ---- Whole encodings ---- */

enum { PLANES = 2, STEPS = 5, PLANES_HEADER = 11, STEPS_HEADER = 6, LARGEST_WHOLE = 1 << 23 };
enum { MOST_CODED_PLANES = 6, MOST_REPEATS = SAMPLES / 100 };

INLINE size_t most_coded(size_t size) { return size + size / 2 + 2 * SLACK; }

INLINE int has_planes(int width, int mantissa) {
    return (width == 2 && (mantissa == 7 || mantissa == 10)) || (width == 4 && mantissa == 23)
        || (width == 8 && mantissa == 52);
}

/* Returns the size of the encoding, or 0 if it does not suit the chunk. */
static size_t encode(Job *job) {
    const size_t header = job->task == ENCODE_PLANES ? PLANES_HEADER : STEPS_HEADER;
    u8 *const stored = job->stored.at;
    Span parts[1 + MOST_CODED_PLANES];
    int count = 0, noisy = 1;
    job->raw.at = stored + header;
    if (job->task != ENCODE_PLANES) {
        if (!find_steps(job, parts)) return 0;
        store(stored, STEPS | job->width << 8, 2);
        count = noisy = 2;
    } else {
        split_planes(job);
        /* Where values repeat, are rounded or follow a pattern, zstd's matches pay. */
        if (set_bits(job->coded_planes) > MOST_CODED_PLANES || job->repeats > MOST_REPEATS) return 0;
        store(stored, PLANES | job->width << 8 | job->mantissa << 16, 3);
        store(stored + 3, job->floor | job->coded_planes << 16, 4);
        parts[count++] = (Span){job->coded.at, job->count};
        for (int p = 0; job->coded_planes >> p; p++) {
            const Span last = parts[count - 1];
            const Span next = {last.at + last.size, p < 8 ? bitmap_size(job->count) : job->count};
            if (job->coded_planes >> p & 1) parts[count++] = next;
        }
    }
    store(stored + header - 4, job->raw.size, 4);
    const size_t used = header + job->raw.size;
    if (used >= job->plain.size) return 0;
    const size_t framed = write_frame(parts, count, noisy, (Span){stored + used, job->plain.size - used});
    return framed ? used + framed : 0;
}

/* Decodes the start of a chain, and returns the number of entries that it got through.
 * It stops at one that is of another kind, or damaged, and has then changed nothing for that one. */
static size_t decode(Job *job) {
    const Span out = job->plain;
    Steps links[LONGEST_CHAIN];
    size_t done = 0, waiting = 0, used = 0;
    for (; done < job->chain_length && out.size <= LARGEST_WHOLE; done++) {
        const Span stored = job->chain[done];
        if (stored.size < PLANES_HEADER) break;
        const int kind = stored.at[0], width = stored.at[1];
        const size_t header = kind == STEPS ? STEPS_HEADER : PLANES_HEADER;
        const Span raw = {stored.at + header, load(stored.at + header - 4, 4)};
        const int is_root = kind == PLANES && !done && has_planes(width, stored.at[2]);
        if (!is_root && !(kind == STEPS && (width == 1 || width == 2))) break;
        if (out.size % width || raw.size > stored.size - header || (waiting && width != job->width)) break;
        /* Links wait in the scratch, to be applied together, for as long as there is surely room for the next. */
        if (job->work.size - used < most_coded(out.size)) break;
        Span coded = {job->work.at + used, most_coded(out.size)};
        if (!(coded.size = read_frame((Span){raw.at + raw.size, stored.size - header - raw.size}, coded))) break;
        job->width = width;
        job->count = out.size / width;
        if (kind == STEPS) {
            if (!open_steps(&links[waiting], coded, raw, width, job->count)) break;
            waiting++;
            used += coded.size;
            continue;
        }
        job->mantissa = stored.at[2];
        job->floor = (int)load(stored.at + 3, 2);
        job->coded_planes = (int)load(stored.at + 5, 2);
        job->coded = coded;
        job->raw = raw;
        if (job->coded_planes >> (width + 6) || !join_planes(job)) break;
    }
    apply_steps(links, waiting, out, job->width);
    return done;
}

/* Checks the base by its checksum, encodes the steps, decodes them onto the base, and checks that. Doing it all for
 * one chunk before the next keeps both in the cache. Returns the size, or 0, and leaves the new checksum. */
static size_t advance(Job *job) {
    if (job->base.size < SHORTEST_SUMMED || checksum(job->base) != job->checksum) return 0;
    const Span link = {job->stored.at, encode(job)};
    Job decoding = {.plain = job->base, .work = job->work, .chain = &link, .chain_length = 1};
    if (!decode(&decoding)) return 0;
    job->checksum = checksum(job->plain);
    return memcmp(job->base.at, job->plain.at, job->plain.size) ? 0 : link.size;
}

/* ---- Dispatch ---- */

KERNEL(deltas, (Job *job), (job)) {
    if (job->task >= FIND_CHANGES) {
        if (job->width == 1) sparse_u8(job);
        else if (job->width == 2) sparse_u16(job);
        else if (job->width == 4) sparse_u32(job);
        else sparse_u64(job);
    } else if (job->width == 1) delta(job, 1);
    else if (job->width == 2) delta(job, 2);
    else if (job->width == 4) delta(job, 4);
    else delta(job, 8);
    return !job->damaged;
}

static void run(Job *job) {
    if (job->task == CHECKSUM) job->result = job->plain.size < SHORTEST_SUMMED ? 0 : checksum(job->plain);
    else if (job->task == DECODE) job->result = decode(job);
    else if (job->task == ADVANCE) job->result = advance(job);
    else if (job->task >= ENCODE_PLANES) job->result = encode(job);
    else if (job->task == SPLIT) split_planes(job);
    else if (job->task == JOIN) join_planes(job);
    else deltas(job);
}

/* Winning the GIL back can take milliseconds, far longer than a little work does. So it is given up only for much. */
static PyThreadState *release_gil_if(int is_much) { return is_much ? PyEval_SaveThread() : NULL; }
static void restore_gil(PyThreadState *released) { if (released) PyEval_RestoreThread(released); }

static void run_all(Job *jobs, size_t count) {
    size_t size = 0;
    for (size_t i = 0; i < count; i++) size += jobs[i].plain.size;
    PyThreadState *released = release_gil_if(size >= 1 << 16);
    for (size_t i = 0; i < count; i++) run(&jobs[i]);
    restore_gil(released);
}

/* ---- Binding ---- */

/* Py_buffer joined the limited API only in 3.11. These two have been in the stable ABI since 3.2, though
 * newer headers omit them. They lock nothing, so only memoryviews are taken, which hold their own lock. */
PyAPI_FUNC(int) PyObject_AsReadBuffer(PyObject *, const void **, Py_ssize_t *);
PyAPI_FUNC(int) PyObject_AsWriteBuffer(PyObject *, void **, Py_ssize_t *);
#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#endif

static int as_span(PyObject *view, Span *span, int writable) {
    void *at;
    Py_ssize_t size;
    if (!PyMemoryView_Check(view)) return PyErr_SetString(PyExc_TypeError, "expected a memoryview"), 0;
    if (writable ? PyObject_AsWriteBuffer(view, &at, &size)
                 : PyObject_AsReadBuffer(view, (const void **)&at, &size))
        return 0;
    *span = (Span){at, (size_t)size};
    return 1;
}

static int input(PyObject *view, void *span) { return as_span(view, span, 0); }
static int output(PyObject *view, void *span) { return as_span(view, span, 1); }

static PyObject *refuse(void) { return PyErr_Format(PyExc_ValueError, "unknown float layout or wrong buffer size"); }

INLINE int is_width(int width) { return width == 1 || width == 2 || width == 4 || width == 8; }

static int is_sound(const Job *job) {
    const int is_delta = job->task == SUBTRACT || job->task == ADD;
    const int width = job->width, mantissa = job->mantissa;
    const size_t size = job->plain.size, room = most_coded(size);
    if (job->task == CHECKSUM || job->task == DECODE) return 1;
    const int has_steps = (width == 1 || width == 2) && job->base.size == size;
    if (job->task >= ENCODE_PLANES)
        return (job->task == ENCODE_PLANES ? has_planes(width, mantissa) : has_steps)
            && size && size % width == 0 && size <= INT32_MAX && job->coded.size >= room
            && job->stored.size >= PLANES_HEADER + size + SLACK;
    if (job->task >= FIND_CHANGES)
        return is_width(width) && size % width == 0
            && (job->task == FIND_CHANGES ? job->base.size == size : job->picked.size / width == job->gaps.size);
    if (!(width == 1 && is_delta && (unsigned)mantissa < 7) && !has_planes(width, mantissa)) return 0;
    if (size % width || size > INT32_MAX) return 0;
    if (is_delta && (job->base.size != size || (width < 4 && job->work.size < size + SLACK))) return 0;
    return job->task == JOIN || job->task == ADD || (job->coded.size >= room && job->raw.size >= size + SLACK);
}

static int prepare(Job *job) {
    if (!is_sound(job)) return refuse(), 0;
    job->count = job->width ? job->plain.size / job->width : 0;
    return 1;
}

static int execute(Job *job) { return prepare(job) && (run_all(job, 1), 1); }

static int parse_chain(PyObject *chain, Job *job, Span **spans) {
    job->chain = *spans;
    job->chain_length = smaller(PyTuple_Size(chain), LONGEST_CHAIN);
    for (size_t i = 0; i < job->chain_length; i++) if (!input(PyTuple_GetItem(chain, i), (*spans)++)) return 0;
    return 1;
}

static int parse_job(PyObject *item, Job *j, Span **spans) {
    PyObject *chain;
    if (j->task == CHECKSUM) return input(item, &j->plain);
    if (!PyTuple_Check(item)) return PyErr_SetString(PyExc_TypeError, "expected a tuple"), 0;
    if (j->task == DECODE)
        return PyArg_ParseTuple(item, "O!O&", &PyTuple_Type, &chain, output, &j->plain) && parse_chain(chain, j, spans);
    if (j->task == ENCODE_STEPS)
        return PyArg_ParseTuple(item, "iO&O&O&", &j->width, input, &j->plain, input, &j->base, output, &j->stored);
    if (j->task == ADVANCE)
        return PyArg_ParseTuple(item, "iO&O&KO&", &j->width, input, &j->plain, output, &j->base, &j->checksum,
                                output, &j->stored);
    return PyArg_ParseTuple(item, "iiO&O&", &j->width, &j->mantissa, input, &j->plain, output, &j->stored);
}

/* Takes a tuple of jobs and the scratch that they share, and returns a list with a result for each job.
 *
 *   encode_planes  (width, mantissa, plain, stored)        the size of the encoding, or 0 if it does not suit
 *   encode_steps   (width, plain, base, stored)            the same
 *   advance_all    (width, plain, base, checksum, stored)  that size, and the checksum of `plain`
 *   decode_chains  (chain, out)                            how many entries of the chain it decoded
 *   checksums      bytes                                   their checksum, or 0 if they are short */
static PyObject *run_batch(int task, PyObject *args) {
    PyObject *items, *results = NULL;
    Span scratch = {NULL, 0};
    if (!PyArg_ParseTuple(args, "O!|O&", &PyTuple_Type, &items, output, &scratch)) return NULL;
    const size_t count = (size_t)PyTuple_Size(items);
    Job *const jobs = PyMem_Calloc(count + 1, sizeof(Job) + (task == DECODE ? LONGEST_CHAIN * sizeof(Span) : 0));
    if (!jobs) return PyErr_NoMemory();
    Span *spans = (Span *)(jobs + count);
    size_t parsed = 0;
    for (; parsed < count; parsed++) {
        jobs[parsed] = (Job){.task = task, .coded = scratch, .work = scratch};
        if (!parse_job(PyTuple_GetItem(items, parsed), &jobs[parsed], &spans) || !prepare(&jobs[parsed])) break;
    }
    if (parsed == count) run_all(jobs, count), results = PyList_New(count);
    for (size_t i = 0; results && i < count; i++) {
        PyObject *result = Py_BuildValue(task == ADVANCE ? "KK" : "K", jobs[i].result, jobs[i].checksum);
        if (!result || PyList_SetItem(results, i, result)) Py_CLEAR(results);
    }
    PyMem_Free(jobs);
    return results;
}

static PyObject *encode_planes(PyObject *module, PyObject *args) { return run_batch(ENCODE_PLANES, args); }
static PyObject *encode_steps(PyObject *module, PyObject *args) { return run_batch(ENCODE_STEPS, args); }
static PyObject *advance_all(PyObject *module, PyObject *args) { return run_batch(ADVANCE, args); }
static PyObject *decode_chains(PyObject *module, PyObject *args) { return run_batch(DECODE, args); }
static PyObject *checksums(PyObject *module, PyObject *args) { return run_batch(CHECKSUM, args); }

static PyObject *split(PyObject *module, PyObject *args) {
    Job j = {.task = SPLIT};
    if (!PyArg_ParseTuple(args, "iiO&O&O&", &j.width, &j.mantissa, input, &j.plain, output, &j.coded,
                          output, &j.raw) || !execute(&j))
        return NULL;
    return Py_BuildValue("iinn", j.floor, j.coded_planes, (Py_ssize_t)j.coded.size, (Py_ssize_t)j.raw.size);
}

static PyObject *join(PyObject *module, PyObject *args) {
    Job j = {.task = JOIN};
    if (!PyArg_ParseTuple(args, "iiiiO&O&O&", &j.width, &j.mantissa, &j.floor, &j.coded_planes,
                          input, &j.coded, input, &j.raw, output, &j.plain) || !execute(&j))
        return NULL;
    return PyBool_FromLong(!j.damaged);
}

static PyObject *subtract(PyObject *module, PyObject *args) {
    Job j = {.task = SUBTRACT};
    if (!PyArg_ParseTuple(args, "iiO&O&O&O&O&", &j.width, &j.mantissa, input, &j.plain, input, &j.base,
                          output, &j.coded, output, &j.raw, output, &j.work) || !execute(&j))
        return NULL;
    return Py_BuildValue("inn", j.context, (Py_ssize_t)j.coded.size, (Py_ssize_t)j.raw.size);
}

static PyObject *add(PyObject *module, PyObject *args) {
    Job j = {.task = ADD};
    if (!PyArg_ParseTuple(args, "iiiO&O&O&O&", &j.width, &j.mantissa, &j.context, input, &j.coded,
                          input, &j.raw, output, &j.plain, output, &j.work))
        return NULL;
    j.base = j.plain;
    return execute(&j) ? PyBool_FromLong(!j.damaged) : NULL;
}

static PyObject *find_changes(PyObject *module, PyObject *args) {
    Job j = {.task = FIND_CHANGES};
    if (!PyArg_ParseTuple(args, "iO&O&O&", &j.width, input, &j.plain, input, &j.base, output, &j.gaps) || !execute(&j))
        return NULL;
    return PyLong_FromSize_t(j.damaged ? 0 : j.gaps.size);
}

static PyObject *gather(PyObject *module, PyObject *args) {
    Job j = {.task = GATHER};
    if (!PyArg_ParseTuple(args, "iO&O&O&", &j.width, input, &j.gaps, input, &j.plain, output, &j.picked)
        || !execute(&j))
        return NULL;
    return PyBool_FromLong(!j.damaged);
}

static PyObject *scatter(PyObject *module, PyObject *args) {
    Job j = {.task = SCATTER};
    if (!PyArg_ParseTuple(args, "iO&O&O&", &j.width, input, &j.gaps, input, &j.picked, output, &j.plain)
        || !execute(&j))
        return NULL;
    return PyBool_FromLong(!j.damaged);
}

static PyObject *has_match(PyObject *module, PyObject *args) {
    Span values;
    int width;
    unsigned long long mask, wanted;
    if (!PyArg_ParseTuple(args, "O&iKK", input, &values, &width, &mask, &wanted)) return NULL;
    if (!is_width(width) || values.size % width || !mask) return refuse();
    PyThreadState *released = release_gil_if(values.size > 1 << 22);
    const size_t found = any_matches(values, width, mask, wanted);
    restore_gil(released);
    return PyBool_FromLong(found != 0);
}

static PyObject *round_floats(PyObject *module, PyObject *args) {
    Span values;
    int width, bits;
    if (!PyArg_ParseTuple(args, "O&ii", input, &values, &width, &bits)) return NULL;
    if ((width != 2 && width != 4) || values.size % width || bits < 0 || bits > 7) return refuse();
    PyObject *const result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(values.size / width * 2));
    if (!result) return NULL;
    u8 *const out = (u8 *)PyBytes_AsString(result);
    PyThreadState *released = release_gil_if(values.size >= 1 << 16);
    round_values(values, width, bits, out);
    restore_gil(released);
    return result;
}

static PyMethodDef methods[] = {
    {"encode_planes", encode_planes, METH_VARARGS, NULL},
    {"encode_steps", encode_steps, METH_VARARGS, NULL},
    {"advance_all", advance_all, METH_VARARGS, NULL},
    {"decode_chains", decode_chains, METH_VARARGS, NULL},
    {"checksums", checksums, METH_VARARGS, NULL},
    {"split", split, METH_VARARGS, NULL},
    {"join", join, METH_VARARGS, NULL},
    {"subtract", subtract, METH_VARARGS, NULL},
    {"add", add, METH_VARARGS, NULL},
    {"find_changes", find_changes, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"scatter", scatter, METH_VARARGS, NULL},
    {"has_match", has_match, METH_VARARGS, NULL},
    {"round_floats", round_floats, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&definition); }
