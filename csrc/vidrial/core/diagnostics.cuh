// What a call gets when no overload of a primitive takes it: one sentence, in place of the list of
// candidates. They return `auto`, so that the assertion comes ahead of errors in the caller.
#pragma once

#include <vidrial/core/layout.cuh>

namespace vidrial {
namespace detail {

// A conversion ranks below every real overload.
struct Anything {
  template <class T>
  VIDRIAL_FN Anything(const T&) {}
};

}  // namespace detail

// clang-format off
#define VIDRIAL_REFUSE(name, sentence)                                                   \
  template <class... Given>                                                              \
  VIDRIAL_FN auto name(detail::Anything, detail::Anything = 0, detail::Anything = 0,     \
                       detail::Anything = 0) {                                           \
    static_assert(int(sizeof...(Given)) < 0, sentence);                                  \
  }

VIDRIAL_REFUSE(load, "load takes a Fragment, and then a view such as tensor.matrix() or tile.view()")
VIDRIAL_REFUSE(store, "store takes a view such as tensor.matrix() or tile.view(), and then a Fragment")
VIDRIAL_REFUSE(load_rows, "load_rows<P> takes a partition and a view such as tensor.column()")
VIDRIAL_REFUSE(store_rows, "store_rows<P> takes a partition, a view such as tensor.column(), and a PerRow of the view's dtype")
VIDRIAL_REFUSE(load_unaligned, "load_unaligned takes a Fragment, a view such as tensor.row(i), and a column")
VIDRIAL_REFUSE(store_unaligned, "store_unaligned takes a view such as tensor.row(i), a column, and a Fragment")
VIDRIAL_REFUSE(load_async, "load_async takes a shared view, a view of a Global whose Vector is 1, and a barrier")
VIDRIAL_REFUSE(add_to, "add_to takes a view of a Global<float, Rank, 2>, and a Fragment of float")
VIDRIAL_REFUSE(fill, "fill takes a Fragment or a view of a Global, and a number")
VIDRIAL_REFUSE(convert, "convert<T> takes the new dtype and a Fragment")
VIDRIAL_REFUSE(scale_rows, "scale_rows takes a Fragment of float, and a PerRow of float in the same partition")
VIDRIAL_REFUSE(reduce_rows, "reduce_rows takes a Fragment of float, as convert<float> gives, and Sum{} or Max{}")
VIDRIAL_REFUSE(fold_rows, "fold_rows takes a PerRow and a Fragment, both of float and in one partition, and Sum{} or Max{}")
VIDRIAL_REFUSE(combine_threads, "combine_threads<P> takes a partition, a PerRow<float, P>, and Sum{} or Max{}")
VIDRIAL_REFUSE(gemm, "gemm takes an Accumulator, which is float32, and then a and b")
VIDRIAL_REFUSE(gemm_add, "gemm_add takes an Accumulator, which is float32, and then a and b")
#undef VIDRIAL_REFUSE
// clang-format on

}  // namespace vidrial
