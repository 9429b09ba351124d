// layer_norm(dropout(input) + residual) (Ba et al., 2016). A row leaves memory once: the later loops over it
// read the cache.
#pragma once

#include "ops/dropout.h"
#include "ops/reduction.h"
#include "teams.h"

namespace tt {
namespace {

template <class T>
struct LayerNormRows {
  using A = Compute<T>;
  static constexpr int kLanes = kPacket<T>;

  int64_t rows, width;
  Mixed<T> sum, weight;
  Dropout<A> dropout;
  A* stats;

  explicit LayerNormRows(const LayerNorm& args)
      : rows(args.rows),
        width(args.width),
        sum(args.sum),
        weight(args.weight),
        dropout(args.mask),
        stats(static_cast<A*>(args.stats)) {}

  template <class... Pointers>
  TT_INLINE bool packets(Pointers... others) const {
    return aligned(sum.data, weight.data, others...) && (kPacketAlignment == 1 || width % kLanes == 0);
  }

  template <class V>
  TT_INLINE V weighted(int64_t column, const V& x) const {
    if (weight.data) return x * weight.template get<V::kLanes>(column);
    return x;
  }

  template <int N>
  TT_INLINE Vec<A, N> normalised(int64_t i, A mean, A inverse_deviation) const {
    return (sum.template get<N>(i) - mean) * inverse_deviation;
  }
};

template <class T>
struct LayerNormForward : LayerNormRows<T> {
  using A = Compute<T>;
  const T* input;
  Mixed<T> residual, bias, output;
  A eps;

  TT_INLINE void operator()(int64_t row) const {
    constexpr int kLanes = kPacket<T>;
    const int64_t width = this->width, start = row * width;
    const bool packets = this->packets(input, residual.data, bias.data, output.data);
    Sum<A, kLanes> total;
    for_span<kLanes>(start, start + width, warp_team(), packets, [&](auto lanes, int64_t i) {
      constexpr int N = decltype(lanes)::value;
      Vec<A, N> x = load<N>(input + i);
      const Vec<A, N> added = residual.template get<N>(i);
      if (this->dropout.words) x = this->dropout(i, x);
      this->sum.put(i, x + added);
      total.add(x + added);
    });
    // Measured from a first estimate, so that a large mean costs no digits.
    const A share = 1 / A(width), estimate = warp_sum(total.total()) * share;
    Sum<A, kLanes> offsets, squares;
    for_span<kLanes>(start, start + width, warp_team(), packets, [&](auto lanes, int64_t i) {
      const auto offset = this->sum.template get<decltype(lanes)::value>(i) - estimate;  // as rounded
      offsets.add(offset), squares.add(offset * offset);
    });
    const A rest = warp_sum(offsets.total()) * share, mean = estimate + rest;
    const A inverse = 1 / sqrt_part(greater(warp_sum(squares.total()) * share - rest * rest, A(0)) + eps);
    if (warp_team().rank == 0) this->stats[2 * row] = mean, this->stats[2 * row + 1] = inverse;
    for_span<kLanes>(start, start + width, warp_team(), packets, [&](auto lanes, int64_t i) {
      constexpr int N = decltype(lanes)::value;
      Vec<A, N> y = this->weighted(i - start, this->template normalised<N>(i, mean, inverse));
      if (bias.data) y = y + bias.template get<N>(i - start);
      output.put(i, y);
    });
  }
};

// A block takes a band of rows, a few at a time. First each warp sums one row. Then each thread takes its
// columns down those rows, which gathers the parameters' gradients without a race.
template <class T>
struct LayerNormBackward : LayerNormRows<T> {
  using A = Compute<T>;
  Mixed<T> grad_output, grad_sum, grad_residual;
  Mixed<T, false> grad_input;
  Partials<A, 2> partials;
  int64_t band_rows;

  TT_INLINE void operator()(int64_t band) const {
    constexpr int kLanes = kPacket<T>;
    const int64_t width = this->width, first = band * band_rows, last = lesser(first + band_rows, this->rows);
    const bool packets = this->packets(grad_output.data, grad_sum.data, grad_residual.data, grad_input.data);
    TT_SHARED A of_row[kBlockWarps][4];  // the mean, the inverse deviation, and the two means of the gradient
    for (int64_t top = first; top < last; top += kBlockWarps) {
      const int count = kBlockWarps == 1 ? 1 : int(lesser<int64_t>(kBlockWarps, last - top));
      if (const int64_t row = top + warp_rank(); row < last) {
        const A mean = this->stats[2 * row], inverse = this->stats[2 * row + 1];
        Accumulator<Sums<2>, A, kLanes> accumulator;
        for_span<kLanes>(0, width, warp_team(), packets, [&](auto lanes, int64_t j) {
          constexpr int N = decltype(lanes)::value;
          const Vec<A, N> grad = this->weighted(j, grad_output.template get<N>(row * width + j));
          accumulator.add(Array<Vec<A, N>, 2>{
              {grad, grad * this->template normalised<N>(row * width + j, mean, inverse)}});
        });
        const auto sums = accumulator.over_warp();
        if (warp_team().rank == 0) {
          A* own = of_row[warp_rank()];
          own[0] = mean, own[1] = inverse, own[2] = sums[0].sum() / A(width),
          own[3] = sums[1].sum() / A(width);
        }
      }
      block_barrier();
      for_span<kLanes>(0, width, block_team(), packets, [&](auto lanes, int64_t j) {
        constexpr int N = decltype(lanes)::value;
        Array<Vec<A, N>, 2> totals = {};
        if (partials.data && top > first) totals = partials.template get<N>(band * width + j);
        TT_ROLLED for (int r = 0; r < count; ++r) {
          const int64_t i = (top + r) * width + j;
          const Vec<A, N> grad = grad_output.template get<N>(i);
          const Vec<A, N> x = this->template normalised<N>(i, of_row[r][0], of_row[r][1]);
          Sums<2>::add(totals, {{grad * x, grad}});
          Vec<A, N> found = (this->weighted(j, grad) - of_row[r][2] - x * of_row[r][3]) * of_row[r][1];
          if (grad_sum.data) found = found + grad_sum.template get<N>(i);
          if (grad_residual.data) grad_residual.put(i, found);
          if (this->dropout.words) found = this->dropout(i, found);
          if (grad_input.data) grad_input.put(i, found);
        }
        if (partials.data) partials.put(band * width + j, totals);
      });
      block_barrier();
    }
  }
};

void layer_norm(const LayerNorm& args, Operand input, Operand residual, Operand bias, Operand output,
                double eps, Context& context) {
  with_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    const LayerNormForward<T> op = {LayerNormRows<T>(args), static_cast<const T*>(input.data),
                                    Mixed<T>(residual),     Mixed<T>(bias),
                                    Mixed<T>(output),       Compute<T>(eps)};
    each_row(op, args.rows, args.width, args.mask, context);
  });
}

void layer_norm_backward(const LayerNorm& args, const LayerNormGradients& grads, Context& context) {
  with_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    // Bands are long enough to leave few partial sums, and short enough to keep those accurate.
    const int64_t band_rows =
        8 * lesser<int64_t>(greater<int64_t>(ceil_div(args.rows, 8 * kFullGrid), 2), 64);
    const int64_t bands = ceil_div(args.rows, band_rows);
    const WriteTotals<2> totals = {{{grads.weight, grads.bias}}};
    LayerNormBackward<T> op = {LayerNormRows<T>(args),
                               Mixed<T>(grads.output),
                               Mixed<T>(grads.sum),
                               Mixed<T>(grads.residual),
                               Mixed<T, false>(grads.input),
                               {},
                               band_rows};
    if (totals.wanted()) op.partials = {{bands, args.width, 1}, context};
    each_block(op, bands, 2 * band_rows * args.width, context);
    if (totals.wanted()) finish_channels<Sums<2>>(op.partials, totals, context);
  });
}

}  // namespace
}  // namespace tt
