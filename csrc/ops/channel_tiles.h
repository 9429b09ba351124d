// The two ways in which the per-channel drivers cut a tensor of [outer, count, inner].
//
// Planes, for a long `inner`: a task is a run within one channel, whose parameters are broadcast.
// Columns, for a short one: the tensor is a matrix whose every column lies in one channel, so that a
// task looks its parameters up once and vectorises across channels.
//
// Either way the tasks leave partial results that are again [outer, count, inner], and the tiles depend
// on the shape alone: results are the same for any number of threads.
//
// An op names its Storage, its number of per-channel parameters and its Reduction. op(i, params) handles
// the lanes at i and returns their terms. finish(channel, totals) receives the reduced terms.
// op.prefetch(i) asks for the memory that op(i) will touch.
#pragma once

#include "ops/reduction.h"

namespace tt {
namespace {

template <class Op>
struct Pass {
  using A = Compute<typename Op::Storage>;
  using Reduction = typename Op::Reduction;
  static constexpr int kLanes = kPacket<typename Op::Storage>, kParams = Op::kParams,
                       kSize = Reduction::kSize;

  Op op;
  Channels channels;
  Array<PerChannel, kParams> params;
  Mask mask;
  Partials<A, kSize> partials;  // null when no total is wanted

  Pass(const Op& op, Channels channels, const PerChannel* values, Mask mask = {})
      : op(op), channels(channels), mask(mask) {
    for (int k = 0; k < kParams; ++k) params[k] = values[k];
  }
};

struct Planes {
  int64_t run, runs;  // the elements of a task, and the tasks of a plane

  Planes(Channels channels, int64_t run) : run(run), runs(ceil_div(channels.inner, run)) {}
  Channels partials(Channels channels) const { return {channels.outer, channels.count, runs}; }
};

struct Columns {
  int64_t merged, width, rows;  // a row is `merged` of the outer slices; the last row may be short
  int64_t task_rows = 1;

  Columns(Channels channels, int64_t merged)
      : merged(merged),
        width(merged * channels.count * channels.inner),
        rows(ceil_div(channels.outer, merged)) {}
  int64_t bands() const { return ceil_div(rows, task_rows); }
  Channels partials(Channels channels) const { return {bands() * merged, channels.count, channels.inner}; }
};

template <class Op, class = void>
constexpr int kCommonCases = 0;
template <class Op>
constexpr int kCommonCases<Op, decltype(void(Op::kCommonCases))> = kBlockThreads == 1 ? Op::kCommonCases : 0;

// Runs loop(op) on a local copy, which stays in registers across the stores. An op may number its common
// cases: a CPU then has a loop for each, in which the options are constants. Testing them for every packet
// costs it as much as light arithmetic does.
template <int kCase = 0, class Op, class Loop>
TT_INLINE void specialised(const Op& shared, Loop loop) {
  if constexpr (kCase < kCommonCases<Op>) {
    if (shared.common_case() != kCase) return specialised<kCase + 1>(shared, loop);
  }
  Op op = shared;
  if constexpr (kCase < kCommonCases<Op>) op.assume(kCase);
  loop(op);
}

// One task of the planes tiling, run by a warp.
template <class Op>
TT_INLINE void run_plane(const Pass<Op>& pass, int64_t task, int64_t channel, int64_t begin, int64_t end) {
  using P = Pass<Op>;
  using A = typename P::A;
  Array<A, P::kParams> values = {};
  TT_FOR(k, P::kParams) values[k] = read<A>(pass.params[k], channel);
  specialised(pass.op, [&](const Op& op) {
    Accumulator<typename P::Reduction, A, P::kLanes> accumulator;
    for_span<P::kLanes>(begin, end, warp_team(), op.operands_aligned(), [&](auto lanes, int64_t i) {
      Array<Vec<A, decltype(lanes)::value>, P::kParams> params = {};
      TT_FOR(k, P::kParams) params[k] = values[k];
      accumulator.add(op(i, params));
    });
    if (P::kSize == 0 || !pass.partials.data) return;
    const auto state = accumulator.over_warp();
    if (warp_team().rank == 0) pass.partials.put(task, state);
  });
}

}  // namespace
}  // namespace tt
