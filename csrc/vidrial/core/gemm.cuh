// Matrix products on the tensor cores, for one warpgroup. Only Hopper's 8- and 16-bit ones are
// asynchronous.
#pragma once

#include <vidrial/arch/sm90/descriptor.cuh>
#include <vidrial/core/tf32_gemm.cuh>

namespace vidrial {

inline constexpr int mma_rows = Arch::mma_rows;

// The elements of K that the tensor cores take at a time.
template <class T>
inline constexpr int mma_depth_of = Arch::mma_depth<T>;
inline constexpr int mma_depth = mma_depth_of<bfloat16>;

template <class T, int Cols>
using MmaFragment = Fragment<T, MmaPartition<mma_rows, Cols>>;

// gemm's a in registers: an MmaFragment, but for 8-bit values. NVRTC cannot deduce its T.
template <class T, int Cols>
using OperandFragment = Fragment<T, MmaPartition<mma_rows, Cols, mma_run<T>>>;

template <int Cols>
using Accumulator = MmaFragment<float, Cols>;

template <class T>
concept summable = is_same_v<T, float> || is_same_v<T, int>;

namespace detail {

// The two strides of a descriptor, for a view whose columns are K. The hardware steps over groups
// of eight swizzled lines, and, when those lines run along M or N, also from panel to panel.
template <class View>
inline constexpr int descriptor_stride =
    View::row_major ? View::bytes_to(8, 0) : View::bytes_to(0, 8);
template <class View>
inline constexpr int descriptor_leading = View::row_major ? 16 : View::bytes_to(View::panel, 0);

template <class View>
VIDRIAL_FN arch::MatrixDescriptor descriptor_of(View view) {
  return {view.origin, descriptor_leading<View>, descriptor_stride<View>, View::swizzle_bytes};
}

template <bool Add, class C, class P, class A, class T, int N, int K, class Offsets, int Swizzle>
VIDRIAL_FN void start_wgmma(Fragment<C, P>& c, A& a, SharedView<T, N, K, Offsets, Swizzle> b,
                            bool keep) {
  using B = decltype(b);
  using Wgmma = conditional_t<is_same_v<C, int>, arch::IntegerWgmma<N>, arch::Wgmma<N>>;
  constexpr bool a_in_registers = is_same_v<A, OperandFragment<T, K>>;
  if constexpr (a_in_registers) pin(a);
  // Telling the compiler that the old values are dead frees their registers until here.
  for_each_element<P>([&](Element e) { Add ? arch::pin(c[e]) : arch::forget(c[e]); });

  arch::wgmma_begin();
  unroll<K / mma_depth_of<T>>([&](int step) {
    const uint64_t b_step = descriptor_of(b).at(B::bytes_to(0, step * mma_depth_of<T>));
    if constexpr (a_in_registers) {
      Wgmma::template from_registers<T, !B::row_major>(c.values, a.words() + 4 * step, b_step,
                                                       keep || step > 0);
    } else {
      const uint64_t a_step = descriptor_of(a).at(A::bytes_to(0, step * mma_depth_of<T>));
      Wgmma::template from_shared<T, !A::row_major, !B::row_major>(c.values, a_step, b_step,
                                                                   keep || step > 0);
    }
  });
  arch::wgmma_commit();
}

template <class A>
struct OperandOf {
  static_assert(is_shared_view<A>,
                "gemm's a must be a shared view, or an MmaFragment that is not const");
  using T = typename A::value_type;
  static constexpr int rows = A::rows, cols = A::cols;
  static constexpr bool k_major = A::row_major;
};

template <class Value, class P>
struct OperandOf<Fragment<Value, P>> {
  static_assert(
      is_same_v<P, MmaPartition<P::rows, P::cols, mma_run<Value>>>,
      "a fragment that is gemm's a must be an MmaFragment, or of 8 bits an OperandFragment");
  using T = Value;
  static constexpr int rows = P::rows, cols = P::cols;
  static constexpr bool k_major = true;
};

template <bool Add, Precision Level, class C, class P, class A, class B>
VIDRIAL_FN void start_product(Fragment<C, P>& c, A& a, B b, bool keep = Add) {
  static_assert(is_shared_view<B>, "gemm's b must be a shared view, such as tile.view()");
  using Left = OperandOf<A>;
  using T = typename B::value_type;
  constexpr bool integers = is_same_v<T, int8_t>;
  static_assert((is_half<T> || is_fp8<T> || integers || is_same_v<T, float>) &&
                    is_same_v<typename Left::T, T>,
                "gemm's a and b must have one dtype: bfloat16, float16, e4m3, int8 or float32");
  static_assert(!integers || (Arch::has_wgmma && B::rows % 64 == 0),
                "gemm of int8 needs WGMMA, and a b with a multiple of 64 rows");
  static_assert(sizeof(T) > 1 || (Left::k_major && B::row_major),
                "gemm takes no transposed view of 8-bit values");
  static_assert(Left::rows == mma_rows,
                "gemm's a must have 64 rows: take a row_group<64> of a taller tile");
  static_assert(Left::cols == B::cols,
                "gemm computes a b^T, so a and b must have the same number of columns: a b of K x "
                "N needs .transposed()");
  static_assert(
      B::cols % Arch::mma_depth<T> == 0,
      "gemm's a and b must have a multiple of 16 columns, or of 8 in float32 and 32 in 8 bits");
  static_assert(B::rows % 8 == 0 && B::rows <= 256,
                "gemm's b must have a multiple of 8 rows, up to 256");
  static_assert(is_same_v<C, conditional_t<integers, int, float>>,
                "gemm's c must be of float, or of int for int8");
  static_assert(is_same_v<P, MmaPartition<mma_rows, B::rows>>,
                "gemm's c must be an Accumulator with a column for each row of b");
  if constexpr (is_same_v<T, float>) {
    // gemm_wait counts only WGMMAs, so none may stay in flight behind this product.
    if constexpr (Arch::has_wgmma) arch::wgmma_wait<0>();
    if (!keep) fill(c, 0.f);
    multiply_tf32<Level>(c, a, b);
  } else if constexpr (Arch::has_wgmma) {
    start_wgmma<Add>(c, a, b, keep);
  } else {
    if (!keep) fill(c, 0.f);
    multiply_by_warps<1>([&](int) -> auto& { return c; }, [&](int) -> auto& { return a; }, b);
  }
}

}  // namespace detail

// Starts c = a b^T. `a` (64 x K) is a fragment or a shared view, and `b` (N x K) a shared view;
// either may be transposed, but for 8-bit values. All three stay in use until gemm_wait. Only
// float32 heeds the Precision.
template <Precision Level = Precision::highest, summable C, class P, class A, class B>
VIDRIAL_FN void gemm(Fragment<C, P>& c, A&& a, B b) {
  detail::start_product<false, Level>(c, a, b);
}

// Starts c += a b^T. Unless it is to `keep` them, the old values count as zero.
template <Precision Level = Precision::highest, summable C, class P, class A, class B>
VIDRIAL_FN void gemm_add(Fragment<C, P>& c, A&& a, B b, bool keep = true) {
  detail::start_product<true, Level>(c, a, b, keep);
}

// Ahead of a loop whose first gemm_add keeps nothing, frees c's registers until here. CUDA 12's
// ptxas serialises that loop's products unless they have a value.
template <class P>
VIDRIAL_FN void discard(Fragment<float, P>& c) {
#if __CUDACC_VER_MAJOR__ == 12
  fill(c, 0.f), pin(c);
#else
  for_each_element<P>([&](Element e) { arch::forget(c[e]); });
#endif
}

// c(i) += a(i) b^T for each i under Count, at once and by mma.sync.
template <int Count, class C, class A, class B>
VIDRIAL_FN void gemm_add_each(C&& c, A&& a, B b) {
  detail::multiply_by_warps<Count>(c, a, b);
}

// Waits until only the last `Later` products are in flight.
template <int Later>
VIDRIAL_FN void gemm_wait() {
  if constexpr (Arch::has_wgmma) arch::wgmma_wait<Later>();
}

// Waits for the product into `c`, leaving the `Later` products started after it in flight.
template <int Later = 0, class C, class P>
VIDRIAL_FN void gemm_wait(Fragment<C, P>& c) {
  gemm_wait<Later>();
  if constexpr (Arch::has_wgmma) pin(c);
}

}  // namespace vidrial
