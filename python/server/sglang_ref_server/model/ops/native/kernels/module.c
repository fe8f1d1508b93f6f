/* The ops as Python functions. Each takes a machine, then its struct's fields in order, with
 * arrays as addresses. Only the Python code beside this folder may call them. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

typedef struct {
    const Kernels *kernels;
    Pool *pool;
    /* During a capture this is a list of Calls as bytes, and otherwise NULL. */
    PyObject *recording;
} Machine;

#define MOST_ARGUMENT_BYTES 144

typedef struct {
    bool (*run)(const Machine *, const void *op);
    char op[MOST_ARGUMENT_BYTES];
} Call;

/* Fills `found` with the kernels that this CPU runs, best first, and then NULL. */
static void find_kernels(const Kernels **found) {
#ifdef __x86_64__
    unsigned a, b, c, d;
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        *found++ = &avx512_kernels;
    if (avx2) *found++ = &avx2_kernels;
#endif
    *found++ = &portable_kernels;
    *found = NULL;
}

#define MOST_KERNELS 4

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    const Kernels *found[MOST_KERNELS];
    find_kernels(found);
    PyObject *sets = PyDict_New();
    for (const Kernels **kernels = found; sets && *kernels; kernels++) {
        PyObject *width = PyLong_FromSize_t((*kernels)->panel_outputs);
        if (!width || PyDict_SetItemString(sets, (*kernels)->name, width) < 0) Py_CLEAR(sets);
        Py_XDECREF(width);
    }
    return sets;
}

static void free_machine(PyObject *capsule) {
    Machine *machine = PyCapsule_GetPointer(capsule, NULL);
    pool_free(machine->pool);
    Py_XDECREF(machine->recording);
    free(machine);
}

static PyObject *new_machine(PyObject *module, PyObject *arguments) {
    const char *name;
    Py_ssize_t threads;
    if (!PyArg_ParseTuple(arguments, "sn", &name, &threads)) return NULL;
    const Kernels *found[MOST_KERNELS], **kernels = found;
    find_kernels(found);
    while (*kernels && strcmp((*kernels)->name, name) != 0) kernels++;
    if (!*kernels || threads < 1)
        return PyErr_Format(PyExc_ValueError, "cannot run %s on %zd threads", name, threads);
    Machine *machine = malloc(sizeof *machine);
    if (machine) *machine = (Machine){*kernels, pool_new(threads)};
    if (machine && machine->pool) return PyCapsule_New(machine, NULL, free_machine);
    free(machine);
    return PyErr_NoMemory();
}

static PyObject *record(PyObject *module, PyObject *arguments) {
    PyObject *capsule, *list;
    if (!PyArg_ParseTuple(arguments, "OO", &capsule, &list)) return NULL;
    Machine *machine = PyCapsule_GetPointer(capsule, NULL);
    if (!machine) return NULL;
    Py_CLEAR(machine->recording);
    if (list != Py_None) machine->recording = Py_NewRef(list);
    Py_RETURN_NONE;
}

static PyObject *stop_reading(PyObject *module, PyObject *arguments) {
    PyObject *capsule;
    if (!PyArg_ParseTuple(arguments, "O", &capsule)) return NULL;
    Machine *machine = PyCapsule_GetPointer(capsule, NULL);
    if (!machine) return NULL;
    pool_stop_reading(machine->pool);
    Py_RETURN_NONE;
}

static PyObject *run_calls(PyObject *capsule, const Call *calls, size_t count) {
    Machine *machine = PyCapsule_GetPointer(capsule, NULL);
    if (!machine) return NULL;
    if (machine->recording) {
        PyObject *bytes = PyBytes_FromStringAndSize((const char *)calls, count * sizeof(Call));
        bool kept = bytes && PyList_Append(machine->recording, bytes) == 0;
        Py_XDECREF(bytes);
        if (!kept) return NULL;
    }
    size_t done = 0;
    PyThreadState *state = PyEval_SaveThread();
    while (done < count && calls[done].run(machine, calls[done].op)) done++;
    PyEval_RestoreThread(state);
    return done == count ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *replay(PyObject *module, PyObject *arguments) {
    PyObject *capsule, *calls;
    if (!PyArg_ParseTuple(arguments, "OS", &capsule, &calls)) return NULL;
    size_t count = PyBytes_Size(calls) / sizeof(Call);
    return run_calls(capsule, (const Call *)PyBytes_AsString(calls), count);
}

/* Addresses and sizes are both read with "n", which writes a Py_ssize_t. */
_Static_assert(sizeof(void *) == sizeof(Py_ssize_t), "addresses must fit Py_ssize_t");

#define BINDING(name, Op, format, ...)                                                    \
    _Static_assert(sizeof(Op) <= MOST_ARGUMENT_BYTES, #Op " must fit a Call");            \
    static bool run_##name(const Machine *machine, const void *bytes) {                   \
        Op op;                                                                            \
        return machine->kernels->name(machine->pool, memcpy(&op, bytes, sizeof op));      \
    }                                                                                     \
    static PyObject *name(PyObject *module, PyObject *arguments) {                        \
        PyObject *capsule;                                                                \
        Op op;                                                                            \
        if (!PyArg_ParseTuple(arguments, "O" format, &capsule, __VA_ARGS__)) return NULL; \
        Call call = {run_##name};                                                         \
        memcpy(call.op, &op, sizeof op);                                                  \
        return run_calls(capsule, &call, 1);                                              \
    }

#define MATRIX &op.matrix.panels, &op.matrix.type, &op.matrix.outputs, &op.matrix.inputs
#define STRIDED(name) &op.name.start, &op.name.sample, &op.name.head, &op.name.token
#define CACHE &op.cache.blocks, &op.cache.heads, &op.cache.kv_heads, &op.cache.head_dim

BINDING(pack, Pack, "(ninn)n", MATRIX, &op.source)
BINDING(lookup, Lookup, "(ninn)nnn", MATRIX, &op.ids, &op.out, &op.rows)
BINDING(linear, Linear, "(ninn)nnnnp(ifn)", MATRIX, &op.bias, &op.x, &op.out, &op.rows,
        &op.accumulate, &op.before.kind, &op.before.eps, &op.before.weight)
BINDING(expect, Expected, "(ninn)n", MATRIX, &op.rows)
BINDING(rms_norm, Norm, "nnnnnf", &op.x, &op.weight, &op.out, &op.rows, &op.width, &op.eps)
BINDING(silu_gate, Gate, "nnnn", &op.gate_up, &op.out, &op.rows, &op.width)
BINDING(mix_experts, Mixture, "nnnnnnnnnnp", &op.experts, &op.x, &op.logits, &op.sums, &op.chosen,
        &op.shares, &op.work, &op.rows, &op.count, &op.top_k, &op.renormalises)
BINDING(gelu_gate, Gate, "nnnn", &op.gate_up, &op.out, &op.rows, &op.width)
BINDING(add_rms_norm, AddNorm, "nnnnnf", &op.x, &op.weight, &op.sums, &op.rows, &op.width, &op.eps)
BINDING(scale, Scale, "nnnf", &op.x, &op.rows, &op.width, &op.factor)
BINDING(rotate_and_store, Rotary, "(nnnn)nn(nn)(nnnn)f", CACHE, &op.qkv, &op.queries,
        &op.query_norm, &op.key_norm, &op.rope_table, &op.positions, &op.slots, &op.rows, &op.eps)
BINDING(attend, Attention, "(nnnn)nn(nnnnnn)n", CACHE, &op.queries, &op.out, &op.first_rows,
        &op.lengths, &op.page_table, &op.spans, &op.table_width, &op.page_size, &op.window)
BINDING(attend_one, AttendOne, "n(nnnn)(nnnn)nnnnnnnnf", &op.queries, STRIDED(keys),
        STRIDED(values), &op.seen, &op.out, &op.samples, &op.heads, &op.kv_heads, &op.tokens,
        &op.key_dim, &op.value_dim, &op.scale)
BINDING(convolve, Convolution, "nnnnnnnn", &op.states, &op.x, &op.weights, &op.bias, &op.out,
        &op.samples, &op.channels, &op.width)
BINDING(delta_rule, DeltaRule, "nnnnnnnnnnnnn", &op.states, &op.queries, &op.keys, &op.values,
        &op.decays, &op.betas, &op.out, &op.samples, &op.tokens, &op.key_heads, &op.heads,
        &op.key_dim, &op.value_dim)
BINDING(log_softmax, LogSoftmax, "nnnnn", &op.logits, &op.temperatures, &op.out, &op.rows,
        &op.width)
BINDING(draw, Draw, "nnnnn", &op.logprobs, &op.options, &op.out, &op.rows, &op.width)
BINDING(top, Top, "nnnnn", &op.values, &op.out, &op.rows, &op.width, &op.count)

static PyObject *describe_expert(PyObject *module, PyObject *arguments) {
    Expert expert;
    Matrix *a = &expert.gate_up, *b = &expert.down;
    if (!PyArg_ParseTuple(arguments, "(ninn)(ninn)", &a->panels, &a->type, &a->outputs, &a->inputs,
                          &b->panels, &b->type, &b->outputs, &b->inputs))
        return NULL;
    return PyBytes_FromStringAndSize((const char *)&expert, sizeof expert);
}

#define METHOD(name) {#name, name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(instruction_sets), METHOD(new_machine), METHOD(pack),
    METHOD(lookup),           METHOD(linear),      METHOD(rms_norm),
    METHOD(silu_gate),        METHOD(attend),      METHOD(rotate_and_store),
    METHOD(log_softmax),      METHOD(draw),        METHOD(top),
    METHOD(gelu_gate),        METHOD(scale),       METHOD(add_rms_norm),
    METHOD(describe_expert),  METHOD(mix_experts), METHOD(delta_rule),
    METHOD(record),           METHOD(replay),      METHOD(expect),
    METHOD(stop_reading),     METHOD(attend_one),  METHOD(convolve),
    {NULL},
};

PyMODINIT_FUNC PyInit__kernels(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", .m_methods = methods};
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntMacro(module, BLOCK_SLOTS) < 0) Py_CLEAR(module);
    return module;
}
