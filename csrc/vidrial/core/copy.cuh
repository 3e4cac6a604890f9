// load(fragment, memory) and store(memory, fragment), as wide as the layouts on both sides allow.
#pragma once

#include <vidrial/core/fragment.cuh>
#include <vidrial/core/global.cuh>
#include <vidrial/core/shared_tile.cuh>

namespace vidrial {
namespace detail {

template <class View>
concept global_view = requires { &View::contains; };

// T is the fragment's dtype, and U the view's. Called in a static_assert, these fail ahead of the
// errors that would follow.
template <class T, class U>
constexpr bool check_load() {
  static_assert(is_same_v<T, remove_const_t<U>>,
                "load does not convert: load a fragment of the view's dtype, then convert<T> it");
  return true;
}

template <class T, class U>
constexpr bool check_store() {
  static_assert(!cuda::std::is_const_v<U>, "a tensor of const T is an input, and takes no store");
  static_assert(is_same_v<T, remove_const_t<U>>,
                "store does not convert: convert<T> the fragment to the view's dtype first");
  return true;
}

// In whole words where it can be, so that narrow values stay packed.
template <class T, int Count, class Word = conditional_t<Count * sizeof(T) % 4 == 0, uint32_t, T>>
struct alignas(Count * sizeof(T)) Vector {
  Word words[Count * sizeof(T) / sizeof(Word)];
};

template <class T, class P, int Contiguous>
inline constexpr int vector_width = cute::gcd(cute::gcd(P::run, Contiguous), int(16 / sizeof(T)));

template <class T, class P, class View>
inline constexpr int shared_vector_width = vector_width<T, P, (View::row_major ? 16 : 1)>;

// Calls f(registers, place) for each vector of a fragment.
template <int Width, class P, class T, class F>
VIDRIAL_FN void for_each_vector(T* values, F&& f) {
  unroll<P::values / Width>([&](int i) { f(values + i * Width, place_of<P>({i * Width, 0})); });
}

template <int Width, class T>
VIDRIAL_FN void read_vector(T* registers, const T* memory) {
  const auto vector = *reinterpret_cast<const Vector<T, Width>*>(memory);
  memcpy(registers, &vector, sizeof(vector));
}

template <int Width, class T>
VIDRIAL_FN void write_vector(T* memory, const T* registers) {
  Vector<T, Width> vector;
  memcpy(&vector, registers, sizeof(vector));
  *reinterpret_cast<Vector<T, Width>*>(memory) = vector;
}

template <class T, class View>
VIDRIAL_FN T* shared_pointer(View view, Place p) {
  arch::check_index("row", p.row, View::rows), arch::check_index("column", p.col, View::cols);
  return static_cast<T*>(__cvta_shared_to_generic(view.address(p.row, p.col)));
}

template <class T, class P, class View>
constexpr bool moves_as_matrices() {
  if constexpr ((sizeof(T) == 2 || (sizeof(T) == 1 && View::row_major)) && P::rows % 16 == 0 &&
                P::cols * sizeof(T) % 32 == 0) {
    return is_same_v<P, MmaPartition<P::rows, P::cols, mma_run<T>>>;
  }
  return false;
}

// Calls f(words, address) for each ldmatrix or stmatrix. Row r of matrix m starts at word m of
// lane 4r, so the partition itself says which address a lane must give. In a transposed view, that
// lane gives column r.
template <class P, class Word, class View, class F>
VIDRIAL_FN void for_each_four_matrices(Word* words, View view, F&& f) {
  const unsigned lane = lane_index();
  const int row = P::origin(P::thread() - lane + (View::row_major ? lane % 8 * 4 : 0)).row;
  const int col = View::row_major ? 0 : lane % 8;
  const Place matrix = P::offset(lane / 8 * P::run);
  const uint32_t first = view.address(row + matrix.row, col + matrix.col);
  unroll<P::values / (4 * P::run)>(
      [&](int i) { f(words + 4 * i, View::block_from(first, 0, P::offset(4 * P::run * i).col)); });
}

}  // namespace detail

// View is GlobalView or FoldedView. Elements past the tensor's edge become `outside`.
template <class T, class P, template <class, int> class View, class U, int Vector>
  requires detail::global_view<View<U, Vector>>
VIDRIAL_FN void load(Fragment<T, P>& x, View<U, Vector> from,
                     cuda::std::type_identity_t<T> outside = {}) {
  static_assert(detail::check_load<T, U>());
  constexpr int width = detail::vector_width<T, P, Vector>;
  fill(x, outside);
  detail::for_each_vector<width, P>(x.values, [&](T* registers, Place p) {
    if (from.contains(p)) detail::read_vector<width>(registers, &from[p]);
  });
}

template <class T, class P, template <class, int> class View, class U, int Vector>
  requires detail::global_view<View<U, Vector>>
VIDRIAL_FN void store(View<U, Vector> to, const Fragment<T, P>& x) {
  static_assert(detail::check_store<T, U>());
  constexpr int width = detail::vector_width<T, P, Vector>;
  detail::for_each_vector<width, P>(x.values, [&](const T* registers, Place p) {
    if constexpr (width * sizeof(T) >= 8) {
      uint32_t words[width * sizeof(T) / 4];
      memcpy(words, registers, sizeof(words));
      arch::store_words_if(to.contains(p), &to[p], words);
    } else if (to.contains(p)) {
      detail::write_vector<width>(&to[p], registers);
    }
  });
}

// Adds atomically, so the view may be broadcast, and other blocks may add to it too.
template <class P>
VIDRIAL_FN void add_to(GlobalView<float, 2> to, const Fragment<float, P>& x) {
  static_assert(P::run % 2 == 0, "add_to needs a partition whose runs have an even length");
  detail::for_each_vector<2, P>(x.values, [&](const float* pair, Place p) {
    if (to.contains(p)) arch::add_pair(&to[p], pair[0], pair[1]);
  });
}

// Reads one value a row from a column. Rows past the tensor's edge get zero.
template <class P, template <class, int> class View, class T, int Vector>
  requires detail::global_view<View<T, Vector>>
VIDRIAL_FN auto load_rows(View<T, Vector> from) {
  PerRow<remove_const_t<T>, P> x;
  for_each_row<P>([&](Element e) {
    const Place p{place_of<P>(e).row, 0};
    x[e] = from.contains(p) ? from[p] : T{};
  });
  return x;
}

// Writes one value a row into a column. Of the threads that share a row, the first writes.
template <class P, template <class, int> class View, class T, int Vector>
  requires detail::global_view<View<T, Vector>>
VIDRIAL_FN void store_rows(View<T, Vector> to, const PerRow<T, P>& x) {
  for_each_row<P>([&](Element e) {
    const Place p{place_of<P>(e).row, 0};
    if (P::origin().col == 0 && to.contains(p)) to[p] = x[e];
  });
}

template <class T, class P, class U, int Rows, int Cols, class Offsets, int Swizzle>
VIDRIAL_FN void load(Fragment<T, P>& x, SharedView<U, Rows, Cols, Offsets, Swizzle> from) {
  static_assert(detail::check_load<T, U>());
  static_assert(P::rows == Rows && P::cols == Cols,
                "a fragment and a shared view must have the same rows and columns");
  if constexpr (detail::moves_as_matrices<T, P, decltype(from)>()) {
    detail::for_each_four_matrices<P>(x.words(), from, [&](uint32_t* words, uint32_t at) {
      if constexpr (decltype(from)::row_major) arch::load_matrices(words, at);
      else arch::load_matrices_transposed(words, at);
    });
  } else {
    constexpr int width = detail::shared_vector_width<T, P, decltype(from)>;
    detail::for_each_vector<width, P>(x.values, [&](T* registers, Place p) {
      detail::read_vector<width>(registers, detail::shared_pointer<T>(from, p));
    });
  }
}

template <class T, class P, class U, int Rows, int Cols, class Offsets, int Swizzle>
VIDRIAL_FN void store(SharedView<U, Rows, Cols, Offsets, Swizzle> to, const Fragment<T, P>& x) {
  static_assert(detail::check_store<T, U>());
  static_assert(P::rows == Rows && P::cols == Cols,
                "a fragment and a shared view must have the same rows and columns");
  if constexpr (Arch::has_stmatrix && detail::moves_as_matrices<T, P, decltype(to)>() &&
                decltype(to)::row_major) {
    detail::for_each_four_matrices<P>(
        x.words(), to, [](const uint32_t* words, uint32_t at) { arch::store_matrices(at, words); });
  } else {
    constexpr int width = detail::shared_vector_width<T, P, decltype(to)>;
    detail::for_each_vector<width, P>(x.values, [&](const T* registers, Place p) {
      detail::write_vector<width>(detail::shared_pointer<T>(to, p), registers);
    });
  }
}

// One warp starts copying 32-bit elements, which may lie anywhere. Those past the edge become zero.
// The barrier must get its last arrival after every lane has made this call.
template <class View, class T>
VIDRIAL_FN void load_async(View to, GlobalView<T, 1> from, arch::Barrier& done) {
  static_assert(sizeof(T) == 4 && is_shared_view<View>,
                "load_async copies 32-bit elements into a shared view");
#pragma unroll 1
  for (int col = lane_index(); col < View::cols; col += warp_threads) {
    unroll<View::rows>([&](int row) {
      arch::copy_word(to.address(row, col), &from[{row, col}], from.contains({row, col}));
    });
  }
  arch::hold_for_copies(done);
}

// One warp sets every element. It takes few registers, for the warps that have few.
template <class T, int Vector>
VIDRIAL_FN void fill(GlobalView<T, Vector> to, cuda::std::type_identity_t<T> value) {
  static_assert(detail::check_store<remove_const_t<T>, T>());
  using P = RowMajorPartition<4, 8 * Vector, 4, 8, Vector>;
  Fragment<T, P> part;
  fill(part, value);
#pragma unroll 1
  for (int row = 0; row < to.rows; row += P::rows) {
#pragma unroll 1
    for (int col = 0; col < to.cols; col += P::cols) store(to.from(row, col), part);
  }
}

namespace detail {

// Among four neighbouring lanes, one bit of the index at a time.
VIDRIAL_FN void transpose_four_words(uint32_t* words) {
  unroll<4>([&](int step) {
    const int bit = 1 + step / 2, low = step % 2 * (3 - bit), high = low + bit;
    const bool upper = lane_index() & bit;
    const uint32_t traded = __shfl_xor_sync(~0u, upper ? words[low] : words[high], bit);
    words[low] = upper ? traded : words[low];
    words[high] = upper ? words[high] : traded;
  });
}

}  // namespace detail

// The four lanes that share an accumulator's row trade their pairs of columns, so that each holds
// runs of eight and can store them at once. Columns are padded to a multiple of 32 with zeros.
template <class T, class P>
VIDRIAL_FN auto widen(const Fragment<T, P>& x) {
  static_assert(sizeof(T) <= 2 && is_same_v<P, MmaPartition<P::rows, P::cols>>,
                "widen takes an MmaFragment of 8- or 16-bit values");
  // A word holds a pair of one row, or, of bytes, the pairs of both rows.
  constexpr int blocks = ceil_div(P::cols, 32), words_a_pair = sizeof(T);
  using PairOfRowOfBlock = Layout<Shape<Int<4>, Ints<words_a_pair, blocks>>,
                                  Stride<Int<words_a_pair>, Ints<1, 4 * words_a_pair>>>;
  Fragment<T, WidePartition<P::rows, 32 * blocks>> wide;
  unroll<words_a_pair * blocks>([&](int run) {
    uint32_t words[4];
    unroll<4>([&](int pair) {
      const int source = PairOfRowOfBlock{}(pair, run);
      words[pair] = source < sizeof(x.values) / 4 ? x.words()[source] : 0;
    });
    detail::transpose_four_words(words);
    unroll<4>([&](int i) {
      const uint32_t halves = i < 2 ? 0x5410 : 0x7632;  // the low ones of two words, or the high
      wide.words()[4 * run + i] =
          sizeof(T) == 2 ? words[i] : __byte_perm(words[i % 2 * 2], words[i % 2 * 2 + 1], halves);
    });
  });
  return wide;
}

}  // namespace vidrial
