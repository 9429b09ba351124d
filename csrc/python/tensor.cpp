#include "python/tensor.h"

#include "python/storage.h"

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

}  // namespace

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
