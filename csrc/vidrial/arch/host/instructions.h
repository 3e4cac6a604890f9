// The twin for the CPU of each function of PTX. The generations' folders say what they do.
#pragma once

#include <vidrial/arch/host/builtins.h>

#include <vidrial/arch/bits.cuh>

namespace vidrial {
namespace emulator {

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

template <class T>
inline constexpr Element element_of = cuda::std::is_same_v<T, bfloat16> ? Element::bfloat16
                                      : cuda::std::is_same_v<T, float>  ? Element::tf32
                                      : is_fp8<T>                       ? Element::e4m3
                                      : cuda::std::is_same_v<T, int8_t> ? Element::int8
                                                                        : Element::float16;

inline const abi::TensorMap& map_at(const void* map) {
  return *static_cast<const abi::TensorMap*>(map);
}

}  // namespace emulator

// math.cuh

inline float fast_exp2(float x) { return emulator::flushed(exp2f(x)); }

namespace arch {

inline float approximate_sqrt(float x) { return sqrtf(emulator::flushed(x)); }
inline float approximate_reciprocal(float x) { return emulator::flushed(1 / emulator::flushed(x)); }
inline float approximate_tanh(float x) { return tanhf(x); }
inline float minimum(float a, float b) { return a < b || a != a ? a : b; }
inline float maximum(float a, float b) { return a > b || a != a ? a : b; }
template <class T>
T opaque(T x) {
  return x;
}

inline void add_pair(float* to, float first, float second) {
  if (Arch::compute_capability >= 90) emulator::check_write(to, 2 * sizeof(float));
  atomicAdd(to, first), atomicAdd(to + 1, second);
}

template <class T>
uint32_t pack(float low, float high) {
  return emulator::round_to(emulator::element_of<T>, low, high);
}

inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return pack<bfloat16>(unpack<bfloat16>(a, false) * unpack<bfloat16>(b, false),
                        unpack<bfloat16>(a, true) * unpack<bfloat16>(b, true));
}

inline uint32_t pack_bytes(int a, int b, int c, int d) {
  const auto byte = [](int x) -> uint32_t { return min(max(x, 0), 255); };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

inline uint32_t repeat_half(uint32_t word, bool high) {
  return (high ? word >> 16 : word & 0xffff) * 0x10001u;
}

inline uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t elsewhere) {
  return (mask & where_set) | (~mask & elsewhere);
}

inline uint64_t join_words(uint32_t low, uint32_t high) { return uint64_t(high) << 32 | low; }

// fp8.cuh

inline uint32_t pack_e4m3(float a, float b, float c, float d) { return round_to_e4m3(a, b, c, d); }

inline uint32_t widen_e4m3(uint32_t word, bool high) {
  return emulator::widen_pair(word >> 16 * high);
}

// thread.cuh

inline bool elect_one() {
  if (Arch::compute_capability >= 90) __syncwarp();
  return lane_index() == 0;
}

inline void named_barrier_wait(int id, int threads) {
  emulator::named_barrier(id, threads, true, false);
}

inline void named_barrier_arrive(int id, int threads) {
  emulator::named_barrier(id, threads, false, false);
}

inline bool named_barrier_any(int id, int threads, bool condition) {
  return emulator::named_barrier(id, threads, true, condition) > 0;
}

using emulator::wait_for_earlier_kernels;

template <int Registers>
void grow_registers() {
  emulator::set_registers(Registers, true);
}

template <int Registers>
void shrink_registers() {
  emulator::set_registers(Registers, false);
}

inline void pin(float&) {}
inline void pin(int&) {}
inline void pin(uint32_t&) {}
inline void forget(float& value) { value = not_a_number; }
inline void forget(int& value) { value = -1; }

inline void check_index(const char* what, int index, int limit) {
  if (unsigned(index) >= limit) emulator::outside_tile(what, index, limit);
}

using emulator::nanoseconds;

// atomic.cuh

inline uint64_t atomic_load(const uint64_t* from) {
  emulator::yield_to_blocks();
  return *from;
}

inline uint64_t load_acquire(const uint64_t* from) { return atomic_load(from); }
inline void store_release(uint64_t* to, uint64_t x) { *to = x; }

inline void compare_and_set(uint64_t* at, uint64_t expected, uint64_t value) {
  atomicCAS(at, expected, value);
}

inline uint64_t increment(uint64_t* at, uint64_t by = 1) { return atomicAdd(at, by); }
inline uint64_t increment_in_order(uint64_t* at, uint64_t by = 1) { return increment(at, by); }

// vector_store.cuh

template <int Count>
[[gnu::no_sanitize_address]] void store_words_if(bool condition, void* to,
                                                 const uint32_t (&words)[Count]) {
  if (!condition) return;
  emulator::check_write(to, sizeof(words));
  for (int i = 0; i < Count; ++i) static_cast<uint32_t*>(to)[i] = words[i];
}

// mbarrier.cuh

class Barrier {
 public:
  void init(int arrivals) { emulator::mbarrier_init(address(), arrivals); }
  void arrive() { emulator::mbarrier_arrive(address(), 0); }
  void arrive_expecting(int bytes) {
    emulator::mbarrier_arrive(address(), Arch::has_tma ? bytes : 0);
  }
  void wait(int parity) { emulator::mbarrier_wait(address(), parity); }
  bool test(int /*parity*/) { return false; }
  uint32_t address() const { return shared_address(&state); }

 private:
  uint64_t state;
};

// async_copy.cuh

inline void copy_word(uint32_t to, const void* from, bool present) {
  emulator::copy_async(to, from, 4, present ? 4 : 0);
}

inline void copy_piece(uint32_t to, const void* from, int bytes = 16) {
  emulator::copy_async(to, from, 16, bytes);
}

inline void hold_for_copies(Barrier& done) { emulator::hold_for_copies(done.address()); }

using emulator::commit_copies;
using emulator::wait_for_copies;

template <int Pending>
void wait_for_copy_groups() {
  emulator::wait_for_copy_groups(Pending);
}

// tma.cuh

inline void tma_load(uint32_t to, const void* map, const TmaCoordinates& at, Barrier& done, Reuse) {
  emulator::tma_load(to, emulator::map_at(map), at, done.address());
}

inline void tma_load_im2col(uint32_t to, const void* map, int /*dims*/, const TmaCoordinates& at,
                            const int (&tap)[3], Barrier& done) {
  const void* traversal = static_cast<const char*>(map) + abi::traversal_offset;
  emulator::tma_load_im2col(to, emulator::map_at(map),
                            *static_cast<const abi::Traversal*>(traversal), at, tap,
                            done.address());
}

inline void tma_store(const void* map, const TmaCoordinates& at, uint32_t from) {
  emulator::tma_store(emulator::map_at(map), at, from, false);
}

inline void tma_reduce_add(const void* map, const TmaCoordinates& at, uint32_t from) {
  emulator::tma_store(emulator::map_at(map), at, from, true);
}

inline void tma_prefetch(const void*, const TmaCoordinates&) {}
inline void tma_prefetch_map(const void*) {}
inline void prefetch(const void*) {}
inline void fence_global_for_async() {}
inline void fence_shared_for_async() { emulator::fence_proxy(); }

using emulator::tma_commit_stores;
using emulator::tma_wait_for_store_reads;
using emulator::tma_wait_for_stores;

// cluster.cuh

using emulator::cluster_arrive;
using emulator::cluster_wait;
using emulator::map_shared_rank;

inline void cluster_arrive_after_init() { cluster_arrive(); }

inline void arrive_at_rank(Barrier& barrier, int rank) {
  emulator::mbarrier_arrive_at_rank(barrier.address(), rank);
}

inline void tma_multicast(uint32_t to, const void* map, const TmaCoordinates& at, Barrier& done,
                          Reuse, unsigned short ranks) {
  emulator::tma_multicast(to, emulator::map_at(map), at, done.address(), ranks);
}

// matrix_copy.cuh

inline void load_matrices(uint32_t* words, uint32_t row_address) {
  emulator::load_matrices(words, row_address, 4, false);
}

inline void load_matrices_transposed(uint32_t* words, uint32_t row_address) {
  emulator::load_matrices(words, row_address, 4, true);
}

template <bool Transposed>
void load_two_matrices(uint32_t* words, uint32_t row_address) {
  emulator::load_matrices(words, row_address, 2, Transposed);
}

using emulator::store_matrices;

// mma.cuh

template <class T>
void mma(float* d, const uint32_t* a, const uint32_t* b) {
  emulator::mma(emulator::element_of<T>, d, a, b);
}

// wgmma.cuh

inline void wgmma_begin() {}

using emulator::wgmma_commit;

template <int Pending>
void wgmma_wait() {
  emulator::wgmma_wait(Pending);
}

template <int N>
struct Wgmma {
  static_assert(N % 8 == 0 && 8 <= N && N <= 256);

  template <class T, bool TransposeA, bool TransposeB>
  static void from_shared(void* d, uint64_t a, uint64_t b, bool accumulate) {
    emulator::wgmma({emulator::element_of<T>, N, static_cast<float*>(d), nullptr, a, b, TransposeA,
                     TransposeB, accumulate});
  }

  template <class T, bool TransposeB>
  static void from_registers(void* d, const uint32_t* a, uint64_t b, bool accumulate) {
    emulator::wgmma({emulator::element_of<T>, N, static_cast<float*>(d), a, 0, b, false, TransposeB,
                     accumulate});
  }
};

template <int N>
using IntegerWgmma = Wgmma<N>;

}  // namespace arch
}  // namespace vidrial
