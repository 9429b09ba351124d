#include "python/tensor.h"

#include <cstring>
#include <string>

namespace tt {
namespace {

// An at::Tensor is one pointer, which Python knows as `_cdata`. Searching for it assumes no object layout.
Py_ssize_t find_handle(py::handle tensor) {
  const auto pointer = tensor.attr("_cdata").cast<uintptr_t>();
  const auto* words = reinterpret_cast<const uintptr_t*>(tensor.ptr());
  for (size_t k = 0; k < Py_TYPE(tensor.ptr())->tp_basicsize / sizeof pointer; ++k) {
    if (words[k] == pointer) return k * sizeof pointer;
  }
  throw py::import_error("this torch lays out its tensor objects in another way: upgrade torchtricks");
}

bool is_plain(PyObject* object) {
  return Py_TYPE(object) == torch.tensor_type || Py_TYPE(object) == torch.parameter_type;
}

// Zero if torch reports an error.
template <class T>
T get(Torch::Getter<T> getter, PyObject* tensor) {
  T result = {};
  getter(reinterpret_cast<char*>(tensor) + torch.handle_offset, &result);
  return result;
}

bool has_storage(PyObject* tensor) {
  if (torch.has_storage) return get(torch.has_storage, tensor);
  const auto answer =
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(torch.has_storage_function.ptr(), tensor));
  if (!answer) PyErr_Clear();
  return answer.ptr() == Py_True;
}

// Settles most tensors without DLPack, which takes a millisecond to refuse a meta or batched one.
bool may_overrun(PyObject* object) {
  constexpr int32_t kCpu = 0, kCuda = 1;  // c10::DeviceType
  if (!is_plain(object) || !has_storage(object)) return false;
  const int32_t device = get(torch.get_device_type, object);
  if (device != kCpu && device != kCuda) return false;
  if (!get(torch.is_contiguous, object)) return true;
  const int64_t end = get(torch.get_storage_offset, object) + get(torch.get_numel, object);
  return end * int64_t(torch.element_size(get(torch.get_dtype, object))) >
         get(torch.get_storage_size, object);
}

bool export_plain(PyObject* object, DLTensor& dl) {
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

bool storage_fits(PyObject* op, PyObject* const* objects, Py_ssize_t count, bool enter_tuples) {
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
PyObject* check_storage(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count > 0 && !storage_fits(args[0], args + 1, count - 1, true)) return nullptr;
  Py_RETURN_NONE;
}

bool is_tensor(PyObject* op, PyObject* object) {
  if (PyObject_TypeCheck(object, torch.tensor_type)) return true;
  if (PyObject_HasAttrString(object, "__torch_function__")) return true;  // such as torch.fx's proxies
  PyErr_Format(PyExc_TypeError, "%S: expected a tensor, but got %.80R", op, object);
  return false;
}

// check_tensors(op, input, others) also raises for what is no tensor. The tuple `others` may hold None.
PyObject* check_tensors(PyObject* self, PyObject* const* args, Py_ssize_t count) {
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
PyObject* forms(PyObject*, PyObject* const* objects, Py_ssize_t count) {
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

// They run on every call, so they skip pybind11's dispatch.
PyMethodDef fast(const char* name, PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL, nullptr};
}

}  // namespace

PyMethodDef guard_functions[] = {
    fast("check_storage", check_storage), fast("check_tensors", check_tensors), fast("forms", forms), {}};

void Torch::load() {
  const py::module_ module = py::module_::import("torch"), ctypes = py::module_::import("ctypes");
  const py::handle tensor = py::object(module.attr("Tensor")).release();
  dlpack = py::capsule(tensor.attr("__dlpack_c_exchange_api__")).get_pointer<const DLPackExchangeAPI>();
  if (dlpack->header.version.major != DLPACK_MAJOR_VERSION) {
    throw py::import_error("this torch uses another major version of DLPack: upgrade torchtricks");
  }
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor.ptr());
  parameter_type =
      reinterpret_cast<PyTypeObject*>(py::object(module.attr("nn").attr("Parameter")).release().ptr());
  is_neg = py::object(tensor.attr("is_neg")).release();
  grad = py::object(tensor.attr("grad")).release();
  // Parts of torch's stable C interface; the lookup follows torch._C to the libraries that it links.
  const py::object library = ctypes.attr("CDLL")(module.attr("_C").attr("__file__"));
  const auto bind = [&](auto& function, const char* name) {
    const py::object address = ctypes.attr("cast")(library.attr(name), ctypes.attr("c_void_p")).attr("value");
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address.cast<uintptr_t>());
  };
  bind(parallel_for, "torch_parallel_for");
  bind(get_num_threads, "torch_get_num_threads");
  bind(get_storage_size, "aoti_torch_get_storage_size");
  bind(get_storage_offset, "aoti_torch_get_storage_offset");
  bind(get_numel, "aoti_torch_get_numel");
  bind(get_dtype, "aoti_torch_get_dtype");
  bind(get_device_type, "aoti_torch_get_device_type");
  bind(is_contiguous, "aoti_torch_is_contiguous");
  bind(element_size, "aoti_torch_dtype_element_size");
  if (py::hasattr(library, "torch_has_storage")) {
    bind(has_storage, "torch_has_storage");
  } else {
    has_storage_function = py::object(module.attr("_C").attr("_has_storage")).release();
  }
  handle_offset = find_handle(tensor());
}

std::optional<Tensor> Tensor::view(py::handle object, bool check_negative_bit) {
  Tensor tensor;
  DLTensor& dl = tensor.dl_;
  if (!export_plain(object.ptr(), dl)) return {};
  const DLDeviceType device = dl.device.device_type;
  if (device != kDLCPU && device != kDLCUDA && device != kDLROCM) return {};
  for (int dim = 0; dim < dl.ndim; ++dim) tensor.size_ *= dl.shape[dim];
  if (!dl.data && tensor.size_ > 0) return {};  // zero tensors and freed storage
  if (!StorageUse(object.ptr(), dl).fits()) return {};
  const auto [code, bits, lanes] = dl.dtype;
  tensor.floating_ = (code == kDLFloat || code == kDLBfloat) && bits >= 16;
  tensor.dtype_ = code == kDLBfloat ? Dtype::bfloat16
                  : bits == 16      ? Dtype::float16
                  : bits == 32      ? Dtype::float32
                                    : Dtype::float64;
  if (check_negative_bit) {
    const auto negative =
        py::reinterpret_steal<py::object>(PyObject_CallOneArg(torch.is_neg.ptr(), object.ptr()));
    if (!negative) throw py::error_already_set();
    if (negative.ptr() == Py_True) return {};
  }
  return tensor;
}

bool Tensor::dense() const {
  for (int64_t covered = 1; covered < size_;) {
    int dim = rank() - 1;
    while (dim >= 0 && (shape(dim) == 1 || stride(dim) != covered)) --dim;
    if (dim < 0) return false;
    covered *= shape(dim);
  }
  return true;
}

bool Tensor::laid_out_like(const Tensor& other) const {
  if (device() != other.device() || rank() != other.rank()) return false;
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape(dim) != other.shape(dim)) return false;
    if (size_ > 0 && shape(dim) > 1 && stride(dim) != other.stride(dim)) return false;
  }
  return true;
}

Channels Tensor::channels(int dim) const {
  if (size_ == 0 || shape(dim) == 1) return {1, 1, size_};
  return {size_ / (shape(dim) * stride(dim)), shape(dim), stride(dim)};
}

}  // namespace tt
