// Guards for the tensors that Python hands to stock ops or to Triton.
#pragma once

#include <cstring>
#include <string>

#include "python/storage.h"

namespace tt {

inline bool has_storage(PyObject* tensor) {
  if (torch.has_storage) return get(torch.has_storage, tensor);
  const auto answer =
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(torch.has_storage_function.ptr(), tensor));
  if (!answer) PyErr_Clear();
  return answer.ptr() == Py_True;
}

// Settles most tensors without DLPack, which takes a millisecond to refuse a meta or batched one.
inline bool may_overrun(PyObject* object) {
  constexpr int32_t kCpu = 0, kCuda = 1;  // c10::DeviceType
  if (!is_plain(object) || !has_storage(object)) return false;
  const int32_t device = get(torch.get_device_type, object);
  if (device != kCpu && device != kCuda) return false;
  if (!get(torch.is_contiguous, object)) return true;
  const int64_t end = get(torch.get_storage_offset, object) + get(torch.get_numel, object);
  return end * int64_t(torch.element_size(get(torch.get_dtype, object))) >
         get(torch.get_storage_size, object);
}

inline bool storage_fits(PyObject* op, PyObject* const* objects, Py_ssize_t count, bool enter_tuples) {
  for (PyObject* const* end = objects + count; objects != end; ++objects) {
    PyObject* object = *objects;
    if (enter_tuples && PyTuple_Check(object) &&
        !storage_fits(op, &PyTuple_GET_ITEM(object, 0), PyTuple_GET_SIZE(object), false))
      return false;
    DLTensor dl;
    if (!may_overrun(object) || !export_plain(object, dl)) continue;
    const StorageUse use(object, dl);
    if (use.fits()) continue;
    std::string shape;
    for (int dim = 0; dim < dl.ndim; ++dim) shape += (dim ? ", " : "") + std::to_string(dl.shape[dim]);
    PyErr_Format(PyExc_RuntimeError,
                 "%S: a tensor of shape (%s%s) needs %lld bytes, but its storage has been %s and holds %lld",
                 op, shape.c_str(), dl.ndim == 1 ? "," : "", static_cast<long long>(use.needed),
                 use.held ? "shrunk" : "freed", static_cast<long long>(use.held));
    return false;
  }
  return true;
}

// check_storage(op, *values) raises if a plain tensor among the values, or in a tuple among them, reaches
// past its storage. Stock ops would crash on it.
inline PyObject* check_storage(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count > 0 && !storage_fits(args[0], args + 1, count - 1, true)) return nullptr;
  Py_RETURN_NONE;
}

inline bool is_tensor(PyObject* op, PyObject* object) {
  if (PyObject_TypeCheck(object, torch.tensor_type)) return true;
  if (PyObject_HasAttrString(object, "__torch_function__")) return true;  // such as torch.fx's proxies
  PyErr_Format(PyExc_TypeError, "%S: expected a tensor, but got %.80R", op, object);
  return false;
}

// check_tensors(op, input, others) also raises for what is no tensor. The tuple `others` may hold None.
inline PyObject* check_tensors(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count != 3 || !PyTuple_Check(args[2]))
    return PyErr_Format(PyExc_TypeError, "expected op, input and a tuple");
  if (!is_tensor(args[0], args[1])) return nullptr;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args[2]); ++i) {
    PyObject* other = PyTuple_GET_ITEM(args[2], i);
    if (other != Py_None && !is_tensor(args[0], other)) return nullptr;
  }
  return check_storage(self, args, count);
}

// forms(*values): 8 bytes a value, a hash of its shape, dtype and device. They are zero unless it is a plain
// tensor within its storage.
inline PyObject* forms(PyObject*, PyObject* const* objects, Py_ssize_t count) {
  PyObject* result = PyBytes_FromStringAndSize(nullptr, count * sizeof(uint64_t));
  for (Py_ssize_t i = 0; result && i < count; ++i) {
    uint64_t hash = 0;
    const auto mix = [&](uint64_t value) {
      hash = (hash + value + 1) * 0x9E3779B97F4A7C15;
      hash ^= hash >> 32;
    };
    DLTensor dl;
    if (export_plain(objects[i], dl) && StorageUse(objects[i], dl).fits()) {
      mix(dl.dtype.code << 8 | dl.dtype.bits);
      mix(uint64_t(dl.device.device_type) << 32 | uint32_t(dl.device.device_id));
      for (int dim = 0; dim < dl.ndim; ++dim) mix(dl.shape[dim]);
    }
    std::memcpy(PyBytes_AS_STRING(result) + i * sizeof hash, &hash, sizeof hash);
  }
  return result;
}

}  // namespace tt
