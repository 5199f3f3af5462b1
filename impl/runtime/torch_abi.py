"""What C code needs to ask torch about a tensor, without torch's headers or a C++ compiler.

Asking from Python costs more than stepping a small tensor. So C calls the functions of torch's stable ABI,
and six of its exported C++ functions. Where a Python tensor keeps its `at::Tensor` is measured here, and
no other layout of torch's is relied on.
"""

import ctypes
import functools

import torch

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

FUNCTIONS = {
    "data_ptr": "aoti_torch_get_data_ptr",
    "dim": "aoti_torch_get_dim",
    "sizes": "aoti_torch_get_sizes",
    "strides": "aoti_torch_get_strides",
    "dtype": "aoti_torch_get_dtype",
    "layout": "aoti_torch_get_layout",
    "device_type": "aoti_torch_get_device_type",
    "device_index": "aoti_torch_get_device_index",
    "storage_size": "aoti_torch_get_storage_size",
    "storage_offset": "aoti_torch_get_storage_offset",
    # A mangled name spells out the arguments, so a function whose arguments have changed is not found.
    "is_neg": "_ZN2at6native6is_negERKNS_6TensorE",
    "is_conj": "_ZN2at6native7is_conjERKNS_6TensorE",
    "is_inference": "_ZN2at6native12is_inferenceERKNS_6TensorE",
    "bump_version": "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
    "grad": "_ZNK3c1010TensorImpl4gradEv",
    "wrap": "_Z16THPVariable_WrapRKN2at10TensorBaseE",
}
_PYTHON_FUNCTIONS = (
    *("PyList_GetItem", "PyList_Append", "PyTuple_GetItem", "PyFloat_AsDouble"),
    *("PyDict_GetItem", "PyDict_Next", "PyDict_Size", "Py_DecRef"),
)
"""From Python's stable ABI."""

DECLARATIONS = """
#include <stdint.h>

typedef struct { intptr_t references; void *type; } Object;  /* PyObject, as Python's stable ABI has it. */
typedef struct Tensor Tensor;

typedef struct {
    int32_t (*data_ptr)(Tensor *, char **);
    int32_t (*dim)(Tensor *, int64_t *);
    int32_t (*sizes)(Tensor *, int64_t **), (*strides)(Tensor *, int64_t **);
    int32_t (*dtype)(Tensor *, int32_t *), (*layout)(Tensor *, int32_t *);
    int32_t (*device_type)(Tensor *, int32_t *), (*device_index)(Tensor *, int32_t *);
    int32_t (*storage_size)(Tensor *, int64_t *), (*storage_offset)(Tensor *, int64_t *);
    _Bool (*is_neg)(Tensor *), (*is_conj)(Tensor *), (*is_inference)(Tensor *);
    void (*bump_version)(Tensor *);
    Tensor *(*grad)(void *impl);
    Object *(*wrap)(Tensor *);

    Object *(*list_item)(Object *, intptr_t);
    int (*list_append)(Object *, Object *);
    Object *(*tuple_item)(Object *, intptr_t);
    double (*as_double)(Object *);
    Object *(*dict_item)(Object *, Object *);
    int (*dict_next)(Object *, intptr_t *, Object **, Object **);
    intptr_t (*dict_size)(Object *);
    void (*release)(Object *);

    Object *none;
    void *tensor_type, *parameter_type;
    intptr_t tensor_offset;
} Abi;

/* `object` must be a torch.Tensor. */
static inline Tensor *unpack(const Abi *abi, Object *object) {
    return (Tensor *)((char *)object + abi->tensor_offset);
}

/* A new reference to `object.grad`, or NULL for a subclass, which may override it. */
static inline Object *grad_of(const Abi *abi, Object *object) {
    if (object->type != abi->tensor_type && object->type != abi->parameter_type) return 0;
    return abi->wrap(abi->grad(*(void **)unpack(abi, object)));
}
"""


@functools.cache
def table() -> "ctypes.Array[ctypes.c_void_p] | None":
    """An `Abi`, or None if this torch or this Python is not as `DECLARATIONS` has it."""
    library = ctypes.CDLL(torch._C.__file__)
    functions = [getattr(library, name, None) for name in FUNCTIONS.values()]
    functions += [getattr(ctypes.pythonapi, name) for name in _PYTHON_FUNCTIONS]
    probe = torch.empty(0, device="cpu")
    size = torch._C.TensorBase.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
    words = list((ctypes.c_size_t * size).from_address(id(probe)))
    if None in functions or words[1] != id(type(probe)) or words.count(probe._cdata) != 1:
        return None
    # An at::Tensor is one pointer, whose value Python knows as `_cdata`.
    offset = words.index(probe._cdata) * ctypes.sizeof(ctypes.c_void_p)
    fields = [*(ctypes.cast(x, ctypes.c_void_p).value for x in functions if x)]
    fields += [id(None), *map(id, PLAIN_TYPES), offset]
    return (ctypes.c_void_p * len(fields))(*fields)
