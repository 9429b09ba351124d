// Optimizer operands with gaps, or in another order than their parameter, pass through buffers in the cache.
#pragma once

#include "cpu/parallel.h"

namespace tt {
namespace {

constexpr int64_t kStage = 1024;  // elements of each operand

// Between elements [first, first + count) of a walk and a dense buffer.
template <class Bits, bool kGather>
void copy_walk(const Walk& walk, char* data, char* buffer, int64_t first, int64_t count) {
  const int last = walk.rank - 1;
  const int64_t width = walk.shape[last], step = walk.stride[last] * sizeof(Bits);
  int64_t index[kWalkRank];
  for (int dim = last; dim >= 0; first /= walk.shape[dim--]) {
    index[dim] = first % walk.shape[dim];
    data += index[dim] * walk.stride[dim] * sizeof(Bits);
  }
  const auto copy = [](char* dense, char* apart, size_t bytes) {
    kGather ? std::memcpy(dense, apart, bytes) : std::memcpy(apart, dense, bytes);
  };
  for (;;) {
    const int64_t run = lesser(width - index[last], count);
    if (step == sizeof(Bits) && run >= 8) {
      copy(buffer, data, run * sizeof(Bits));
    } else {
      for (int64_t k = 0; k < run; ++k) copy(buffer + k * sizeof(Bits), data + k * step, sizeof(Bits));
    }
    if ((count -= run) == 0) return;
    buffer += run * sizeof(Bits);
    int64_t jump = -index[last] * walk.stride[last];
    index[last] = 0;
    int dim = last - 1;
    for (; ++index[dim] == walk.shape[dim]; index[dim--] = 0)
      jump -= (walk.shape[dim] - 1) * walk.stride[dim];
    data += (jump + walk.stride[dim]) * int64_t(sizeof(Bits));
  }
}

template <bool kGather>
void copy_walk(const Walk& walk, int bytes, char* data, char* buffer, int64_t first, int64_t count) {
  (bytes == 2   ? copy_walk<uint16_t, kGather>
   : bytes == 4 ? copy_walk<uint32_t, kGather>
                : copy_walk<uint64_t, kGather>)(walk, data, buffer, first, count);
}

// Calls f for each piece of a task, as a slot of one task. Without `update`, it has only a gradient.
TT_NOINLINE void staged(const Slot& slot, const Walks& walks, Dtype dtype, int64_t task, bool update,
                        void (*f)(const Slot&, void*), void* closure) {
  alignas(64) char buffers[kWalked][kStage * sizeof(double)];
  void* const own[kWalked] = {
      const_cast<void*>(slot.grad), slot.param, slot.state[0], slot.state[1], slot.state[2], slot.ema};
  const auto bytes = [&](int k) { return size_of(k == kWalkedAverage ? compute_dtype(dtype) : dtype); };
  const int operands = update ? kWalked : 1;
  const int64_t end = lesser((task + 1) * slot.task_channels, slot.channels.count);
  for (int64_t first = task * slot.task_channels; first < end; first += kStage) {
    const int64_t count = lesser(kStage, end - first);
    void* at[kWalked] = {};
    for (int k = 0; k < operands; ++k) {
      char* const data = static_cast<char*>(own[k]);
      if (data) at[k] = walks.of[k].rank ? buffers[k] : data + first * bytes(k);
      if (walks.of[k].rank) copy_walk<true>(walks.of[k], bytes(k), data, buffers[k], first, count);
    }
    Slot dense = slot;
    dense.grad = at[kWalkedGrad], dense.param = at[kWalkedParam], dense.ema = at[kWalkedAverage];
    for (int k = 0; k < kMaxStates; ++k) dense.state[k] = at[kWalkedStates + k];
    dense.channels.count = count;
    f(dense, closure);
    for (int k = kWalkedParam; k < operands; ++k) {
      if (walks.of[k].rank)
        copy_walk<false>(walks.of[k], bytes(k), static_cast<char*>(own[k]), buffers[k], first, count);
    }
  }
}

}  // namespace
}  // namespace tt
