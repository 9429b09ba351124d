// Whether a tensor's storage holds all of its elements.
#pragma once

#include "python/tensor.h"

namespace tt {

inline bool is_plain(PyObject* object) {
  return Py_TYPE(object) == torch.tensor_type || Py_TYPE(object) == torch.parameter_type;
}

// Zero if torch reports an error.
template <class T>
T get(Torch::Getter<T> getter, PyObject* tensor) {
  T result = {};
  getter(reinterpret_cast<char*>(tensor) + torch.handle_offset, &result);
  return result;
}

inline bool export_plain(PyObject* object, DLTensor& dl) {
  if (!is_plain(object)) return false;
  if (torch.dlpack->dltensor_from_py_object_no_sync(object, &dl) == 0) return true;
  PyErr_Clear();  // sparse, nested, batched and meta tensors end here
  return false;
}

// In bytes. `untyped_storage().resize_()` leaves a tensor's shape as it was, and DLPack does not tell.
struct StorageUse {
  int64_t needed = 0, held = 0;

  StorageUse(PyObject* object, const DLTensor& dl) {
    int64_t last = 0;
    for (int dim = 0; dim < dl.ndim; ++dim) {
      if (dl.shape[dim] == 0) return;
      last += (dl.shape[dim] - 1) * dl.strides[dim];
    }
    needed = (get(torch.get_storage_offset, object) + last + 1) * (dl.dtype.bits * dl.dtype.lanes / 8);
    held = get(torch.get_storage_size, object);
  }

  bool fits() const { return needed <= held; }
};

}  // namespace tt
