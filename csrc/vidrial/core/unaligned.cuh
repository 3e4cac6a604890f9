// Wide loads and stores along a row that may start and end anywhere, as those of a matrix with an
// odd number of columns do. Tiles start at aligned addresses, and so the first one before the row.
#pragma once

#include <vidrial/core/copy.cuh>

namespace vidrial {

using arch::Reuse;

// The column, 0 or less, at which the 128-byte line of the row's first element starts.
template <class T, int Vector>
VIDRIAL_FN int aligned_start(GlobalView<T, Vector> row) {
  return -int(reinterpret_cast<uint64_t>(row.origin) % 128 / sizeof(T));
}

namespace detail {

// Calls whole(registers, memory) for each run of 16 bytes that is aligned and within the row, and
// then part(registers, its column) for the others that reach into it.
template <class P, class T, class View, class Whole, class Part>
VIDRIAL_FN void for_each_run(T* values, View row, int col, Whole&& whole, Part&& part) {
  constexpr int width = 16 / sizeof(T);
  static_assert(P::rows == 1 && P::run % width == 0,
                "an unaligned load or store needs a partition of one row, in runs of 16 bytes");
  const int cols = row.rows > 0 ? row.cols : 0;
  const bool aligned =
      row.col_stride == 1 && reinterpret_cast<uint64_t>(row.origin + col) % 16 == 0;
  const auto is_whole = [&](int at) { return aligned && at >= 0 && at <= cols - width; };
  for_each_vector<width, P>(values, [&](T* registers, Place p) {
    if (is_whole(col + p.col)) whole(registers, row.origin + col + p.col);
  });
  if (aligned && col >= 0 && col <= cols - P::cols) [[likely]]
    return;
  for_each_vector<width, P>(values, [&](T* registers, Place p) {
    const int at = col + p.col;
    if (!is_whole(at) && at > -width && at < cols) part(registers, at);
  });
}

}  // namespace detail

// The tile at `col`, which may be negative, in the view's first row. Elements on either side of the
// row become `outside`. It takes any column and strides, but is fast only for a contiguous row
// and a column that is a multiple of 16 bytes from aligned_start.
template <class T, class P, class U, int Vector>
VIDRIAL_FN void load_unaligned(Fragment<T, P>& x, GlobalView<U, Vector> row, int col,
                               cuda::std::type_identity_t<T> outside = {},
                               Reuse reuse = Reuse::likely) {
  static_assert(detail::check_load<T, U>());
  const auto whole = [&](T* registers, const T* memory) {
    const auto* from = reinterpret_cast<const uint4*>(memory);
    const uint4 run = reuse == Reuse::never ? __ldcs(from) : *from;
    memcpy(registers, &run, sizeof(run));
  };
  const auto part = [&](T* registers, int at) {
    T run[16 / sizeof(T)];
    const T* from = &row[{0, at}];
    unroll<16 / sizeof(T)>([&](int i) {
      run[i] = unsigned(at + i) < row.cols ? *from : outside;
      from += row.col_stride;
    });
    detail::Vector<T, 16 / sizeof(T)> words;
    memcpy(&words, run, sizeof(run)), memcpy(registers, &words, sizeof(run));
  };
  fill(x, outside);
  detail::for_each_run<P>(x.values, row, col, whole, part);
}

// The same way back. It writes nothing on either side of the row.
template <class T, class P, class U, int Vector>
VIDRIAL_FN void store_unaligned(GlobalView<U, Vector> row, int col, const Fragment<T, P>& x,
                                Reuse reuse = Reuse::likely) {
  static_assert(detail::check_store<T, U>());
  const auto whole = [&](const T* registers, T* memory) {
    uint4 run;
    memcpy(&run, registers, sizeof(run));
    if (reuse == Reuse::never) __stcs(reinterpret_cast<uint4*>(memory), run);
    else arch::store_words_if(true, memory, {run.x, run.y, run.z, run.w});
  };
  const auto part = [&](const T* registers, int at) {
    T* to = &row[{0, at}];
    unroll<16 / sizeof(T)>([&](int i) {
      if (unsigned(at + i) < row.cols) *to = registers[i];
      to += row.col_stride;
    });
  };
  detail::for_each_run<P>(x.values, row, col, whole, part);
}

}  // namespace vidrial
