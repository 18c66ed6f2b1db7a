/* The Python module. It trusts its caller, CpuOps, for shapes and addresses. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "pool.h"
#include "table.h"

enum level { PORTABLE, AVX2, AVX512 }; /* as LEVELS in __init__.py */

static enum level best_level(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) return AVX512;
    /* Every processor with these two also has F16C. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return AVX2;
#endif
    return PORTABLE;
}

static struct kernels choose(enum level level) {
    struct kernels kernels = portable_kernels;
#ifdef __x86_64__
    if (level >= AVX2) kernels = avx2_kernels;
    if (level == AVX512) kernels.linear = avx512_linear;
#endif
    return kernels;
}

/* Defines the Python function `op(level, *fields)`, which fills `struct op` and runs it without the
 * GIL. Addresses are read as "n", an integer of a pointer's size. */
#define BIND(op, format, ...)                                                      \
    static PyObject *py_##op(PyObject *module, PyObject *args) {                   \
        int level;                                                                 \
        struct op job;                                                             \
        if (!PyArg_ParseTuple(args, "i" format, &level, __VA_ARGS__)) return NULL; \
        Py_BEGIN_ALLOW_THREADS choose(level).op(&job);                             \
        Py_END_ALLOW_THREADS Py_RETURN_NONE;                                       \
    }

#define LAYER_FORMAT "(nnnnnnn)"
#define LAYER                                                                       \
    &job.layer.qkv, &job.layer.cache, &job.layer.num_heads, &job.layer.num_kv_heads, \
        &job.layer.head_dim, &job.layer.num_blocks, &job.layer.block_size

BIND(linear, "nnninnnnn", &job.out, &job.x, &job.panels, &job.format, &job.num_rows,
     &job.num_outputs, &job.num_inputs, &job.group_size, &job.num_unused)
BIND(add_rms_norm, "nnnnfnn", &job.out, &job.x, &job.residual, &job.weight, &job.eps,
     &job.num_rows, &job.width)
BIND(silu_mul, "nnnn", &job.out, &job.gate_up, &job.num_rows, &job.width)
BIND(rope_store, LAYER_FORMAT "nnfnnn", LAYER, &job.cos_sin, &job.qk_norm, &job.eps,
     &job.positions, &job.slots, &job.num_rows)
BIND(attention, LAYER_FORMAT "nnnnnnnnnn", LAYER, &job.out, &job.positions, &job.query_starts,
     &job.context_lens, &job.block_starts, &job.block_ids, &job.ancestors, &job.num_requests,
     &job.window, &job.first_position)
BIND(truncate, "nnnnnnn", &job.logits, &job.temperature, &job.top_k, &job.top_p, &job.min_p,
     &job.num_rows, &job.width)
BIND(sample, "nnnnnnnn", &job.scores, &job.ids, &job.logits, &job.temperature, &job.keys,
     &job.num_rows, &job.width, &job.first_id)
BIND(rank, "nnnnnnnn", &job.scores, &job.ids, &job.logits, &job.temperature, &job.keys,
     &job.num_rows, &job.width, &job.count)

/* Converters for "O&". Every field of these two structs has a pointer's size, so a tuple of
 * integers in the fields' order fills one. */
static int read_words(PyObject *tuple, void *to, size_t num_bytes) {
    for (size_t i = 0; i < num_bytes / sizeof(isize); i++) {
        PyObject *item = PyTuple_GetItem(tuple, i);
        const isize word = item ? PyLong_AsSsize_t(item) : -1;
        if (word == -1 && PyErr_Occurred()) return 0;
        __builtin_memcpy((char *)to + i * sizeof word, &word, sizeof word);
    }
    return 1;
}

static int read_table(PyObject *tuple, void *to) {
    return read_words(tuple, to, sizeof(struct table));
}

static int read_batch(PyObject *tuple, void *to) {
    return read_words(tuple, to, sizeof(struct batch));
}

#define TABLE_FORMAT "O&O&"
#define TABLE read_table, &job.table, read_batch, &job.batch

BIND(penalize, TABLE_FORMAT "nnn", TABLE, &job.logits, &job.width, &job.first_id)

/* These three keep the GIL: they take microseconds, and getting it back may take milliseconds. */
static PyObject *py_gather(PyObject *module, PyObject *args) {
    struct gather job;
    if (!PyArg_ParseTuple(args, TABLE_FORMAT, TABLE)) return NULL;
    gather_batch(&job);
    Py_RETURN_NONE;
}

static PyObject *py_accept(PyObject *module, PyObject *args) {
    struct accept job;
    if (!PyArg_ParseTuple(args, TABLE_FORMAT "nnnnn", TABLE, &job.committed, &job.num_kept,
                          &job.sources, &job.sampled, &job.num_sampled))
        return NULL;
    accept_batch(&job);
    Py_RETURN_NONE;
}

static PyObject *py_set_nodes(PyObject *module, PyObject *args) {
    int32_t *draft_ids;
    const int32_t *owners, *ids;
    isize num_rows, width, node;
    if (!PyArg_ParseTuple(args, "nnnnnn", &draft_ids, &owners, &ids, &num_rows, &width, &node))
        return NULL;
    for (isize row = 0; row < num_rows; row++)
        draft_ids[owners[row] * MAX_DRAFT_NODES + node] = ids[row * width];
    Py_RETURN_NONE;
}

static PyObject *py_best_level(PyObject *module, PyObject *args) {
    return PyLong_FromLong(best_level());
}

static PyObject *py_set_num_threads(PyObject *module, PyObject *args) {
    int num_threads;
    if (!PyArg_ParseTuple(args, "i", &num_threads)) return NULL;
    pool_resize(num_threads < 1 ? 1 : num_threads);
    Py_RETURN_NONE;
}

#define METHOD(name) {#name, py_##name, METH_VARARGS}

static PyMethodDef methods[] = {
    METHOD(best_level), METHOD(set_num_threads), METHOD(linear),    METHOD(add_rms_norm),
    METHOD(silu_mul),   METHOD(rope_store),      METHOD(attention), METHOD(truncate),
    METHOD(sample),     METHOD(rank),            METHOD(penalize),  METHOD(gather),
    METHOD(accept),     METHOD(set_nodes),       {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
