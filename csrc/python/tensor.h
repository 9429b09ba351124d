// Tensors as the native code sees them: through DLPack, with no libtorch.
#pragma once

#include <dlpack.h>
#include <pybind11/pybind11.h>

#include <optional>

#include "kernels.h"

namespace tt {

namespace py = pybind11;

constexpr int kHost = -1;  // a device is this or a GPU's index

// The few things that are looked up in torch, once, at import.
struct Torch {
  const DLPackExchangeAPI* dlpack;
  PyTypeObject *tensor_type, *parameter_type;
  py::handle is_neg, grad;  // torch.Tensor's descriptors
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Context::Range body, void* closure);
  int32_t (*get_num_threads)(uint32_t* count);

  // These take the address of an at::Tensor, which lies `handle_offset` bytes into its Python object.
  template <class T>
  using Getter = int32_t (*)(void* handle, T* result);
  Getter<int64_t> get_storage_size, get_storage_offset, get_numel;
  Getter<int32_t> get_dtype, get_device_type;
  Getter<bool> is_contiguous,
      has_storage;  // older versions lack the last, and `has_storage_function` stands in
  py::handle has_storage_function;
  size_t (*element_size)(int32_t dtype);
  Py_ssize_t handle_offset;

  void load();
};
inline Torch torch;

class Tensor {
 public:
  // Empty unless the object is a plain strided tensor on a CPU or GPU whose memory holds its values.
  static std::optional<Tensor> view(py::handle object, bool check_negative_bit = true);

  void* data() const { return static_cast<char*>(dl_.data) + dl_.byte_offset; }
  int64_t size() const { return size_; }
  int rank() const { return dl_.ndim; }
  int64_t shape(int dim) const { return dl_.shape[dim]; }
  int64_t stride(int dim) const { return dl_.strides[dim]; }
  int device() const { return dl_.device.device_type == kDLCPU ? kHost : dl_.device.device_id; }
  bool is_integer(int bits) const { return dl_.dtype.code <= kDLUInt && dl_.dtype.bits == bits; }
  bool floating() const { return floating_; }  // of a dtype that kernels serve
  Dtype dtype() const { return dtype_; }
  bool is(Dtype dtype) const { return floating_ && dtype_ == dtype; }

  // The elements fill their memory without gaps or overlaps, in any order of the dims.
  bool dense() const;
  // Same device and shape, and every element at the same offset.
  bool laid_out_like(const Tensor& other) const;
  // A dense tensor's memory around one dim.
  Channels channels(int dim) const;

 private:
  DLTensor dl_;
  int64_t size_ = 1;
  Dtype dtype_;
  bool floating_;
};

}  // namespace tt
