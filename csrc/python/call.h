// One call into a back end: checks the operands, and lends the kernel threads, memory and a stream.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "python/tensor.h"

namespace tt {

// A table of kernels and the kind of memory they work on. Emulated CUDA kernels work on the host's.
struct Backend {
  const Kernels* kernels;
  bool for_gpu;
};

// An output of this size, with its input, overflows most last-level caches. Only a kernel's sole output is
// streamed: several streams at once are slower than plain stores.
inline bool too_large_to_cache(Operand output, int64_t size) {
  return size * size_of(output.dtype) >= 16 << 20;
}

void prefer_huge_pages(void* data, size_t bytes);

class Call final : public Context {
 public:
  Call(const Backend& backend, const char* op) : backend_(backend), op_(op) {}

  // The first tensor, or this, fixes the device that all others must be on.
  void use_device(int index);

  Tensor tensor(py::handle object, const char* name);
  Tensor dense(py::handle object, const char* name);  // of a floating dtype
  // None gives a null operand. `wide` also admits the compute dtype.
  Operand like(const Tensor& model, py::handle object, const char* name, bool wide = false);
  Operand output_like(const Tensor& model, py::handle object, const char* name, bool wide = false);
  Operand fresh(Operand output, int64_t size);  // prepares a newly allocated output
  PerChannel per_channel(py::handle object, int64_t count, const char* name, double fill = 0);
  Mask mask(py::handle words, py::handle key, uint32_t threshold, double scale, int64_t size);
  void* buffer(py::handle object, int64_t size, int bits, const char* name);    // of integers
  void* table(py::handle object, int64_t size, Dtype dtype, const char* name);  // contiguous
  double* double_scalar(py::handle object, const char* name);
  Channels channels(const Tensor& tensor, std::optional<int> dim);

  // Other Python threads run meanwhile, unless the work is too short to pay for the hand-over.
  template <class F>
  void run(int64_t size, F f) {
    std::optional<py::gil_scoped_release> release;
    if (backend_.kernels->on_host && size > 32768) release.emplace();
    f(*backend_.kernels);
  }

  Activation activation(int code) {
    require(0 <= code && code <= int(Activation::sigmoid), "activation", "is unknown");
    return Activation(code);
  }

  Operand present(Operand operand, const char* name) {
    require(operand.data, name, "is missing");
    return operand;
  }

  void require(bool condition, const char* name, const char* problem) {
    if (!condition) fail((std::string(name) + " " + problem).c_str());
  }

  void* scratch(size_t bytes) override;
  void parallel_for(int64_t count, int64_t grain, Range body, void* closure) override;
  int threads() override;
  [[noreturn]] void fail(const char* message) override;

 private:
  const Backend& backend_;
  const char* op_;
  std::optional<int> device_;
  std::vector<std::unique_ptr<char[]>> host_scratch_;
  std::vector<py::object> device_scratch_;
};

}  // namespace tt
