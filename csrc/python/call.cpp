#include "python/call.h"

#include <stdexcept>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace tt {

// malloc often maps a block this large afresh, and faulting it in 4 KB at a time costs several times
// what a kernel does. Huge pages are only a hint: the call's result does not matter.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20, kLarge = 4 << 20;
  if (bytes < kLarge) return;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void Call::use_device(int index) {
  require((index != kHost) == backend_.for_gpu, "this back end", "does not serve the tensors' device");
  device_ = index;
  if (index == kHost) return;
  device = index;
  static PyObject* current_stream = nullptr;
  if (!current_stream) {
    current_stream =
        py::object(py::module_::import("torch._C").attr("_cuda_getCurrentRawStream")).release().ptr();
  }
  stream = reinterpret_cast<void*>(py::handle(current_stream)(index).cast<uintptr_t>());
}

Tensor Call::tensor(py::handle object, const char* name) {
  // The negative bit was ruled out when the back end was picked, and cannot make an access unsafe.
  const std::optional<Tensor> view = Tensor::view(object, false);
  require(view.has_value(), name, "is not a plain tensor with storage");
  if (!device_) use_device(view->device());
  require(view->device() == *device_, name, "is on another device than the other operands");
  return *view;
}

Tensor Call::dense(py::handle object, const char* name) {
  const Tensor view = tensor(object, name);
  require(view.floating() && view.dense(), name, "is not a dense floating-point tensor");
  return view;
}

Operand Call::like(const Tensor& model, py::handle object, const char* name, bool wide) {
  if (object.is_none()) return {};
  const Tensor view = tensor(object, name);
  require(view.laid_out_like(model), name, "differs from the input in shape or strides");
  const bool fits = view.is(model.dtype()) || (wide && view.is(compute_dtype(model.dtype())));
  require(fits, name, "differs from the input in dtype");
  return {view.data(), view.dtype()};
}

Operand Call::output_like(const Tensor& model, py::handle object, const char* name, bool wide) {
  return fresh(like(model, object, name, wide), model.size());
}

Operand Call::fresh(Operand output, int64_t size) {
  if (output.data && !backend_.for_gpu) prefer_huge_pages(output.data, size * size_of(output.dtype));
  return output;
}

PerChannel Call::per_channel(py::handle object, int64_t count, const char* name, double fill) {
  if (object.is_none()) return {nullptr, Dtype::float32, 0, fill};
  const Tensor view = tensor(object, name);
  require(view.floating() && view.rank() <= 1 && view.size() == count, name,
          "does not hold one float a channel");
  return {view.data(), view.dtype(), view.rank() ? view.stride(0) : 0, fill};
}

void* Call::buffer(py::handle object, int64_t size, int bits, const char* name) {
  if (object.is_none()) return nullptr;
  const Tensor view = tensor(object, name);
  require(view.is_integer(bits) && view.size() == size && view.dense(), name, "has the wrong size or dtype");
  return view.data();
}

void* Call::table(py::handle object, int64_t size, Dtype dtype, const char* name) {
  const Tensor view = dense(object, name);
  require(view.is(dtype) && view.size() == size, name, "has the wrong size or dtype");
  return view.data();
}

Mask Call::mask(py::handle words, py::handle key, uint32_t threshold, double scale, int64_t size) {
  require(key.is_none() || !words.is_none(), "key", "comes without a mask to fill");
  return {static_cast<uint32_t*>(buffer(words, (size + 31) / 32, 32, "mask")),
          static_cast<const int64_t*>(buffer(key, 1, 64, "key")), threshold, scale};
}

double* Call::double_scalar(py::handle object, const char* name) {
  if (object.is_none()) return nullptr;
  const Tensor view = tensor(object, name);
  require(view.is(Dtype::float64) && view.size() == 1, name, "is not one float64");
  return static_cast<double*>(view.data());
}

Channels Call::channels(const Tensor& tensor, std::optional<int> dim) {
  if (!dim) return {1, 1, tensor.size()};
  require(0 <= *dim && *dim < tensor.rank(), "dim", "is out of range");
  return tensor.channels(*dim);
}

void* Call::scratch(size_t bytes) {
  if (!backend_.for_gpu) return host_scratch_.emplace_back(new char[bytes]).get();
  // torch's allocator reuses a block only in stream order, so it may be freed before the kernel has run.
  const py::module_ module = py::module_::import("torch");
  const py::object block = module.attr("empty")(bytes, py::arg("dtype") = module.attr("uint8"),
                                                py::arg("device") = module.attr("device")("cuda", device));
  return tensor(device_scratch_.emplace_back(block), "scratch memory").data();
}

void Call::parallel_for(int64_t count, int64_t grain, Range body, void* closure) {
  if (torch.parallel_for(0, count, grain, body, closure) != 0) fail("torch's thread pool reported an error");
}

int Call::threads() {
  uint32_t count = 1;
  if (torch.get_num_threads(&count) != 0) fail("torch's thread pool reported an error");
  return int(count);
}

void Call::fail(const char* message) { throw std::runtime_error(std::string(op_) + ": " + message); }

}  // namespace tt
