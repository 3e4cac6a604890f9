// What a kernel asks of the emulator's runtime. Both sides compile this file.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <vector_types.h>
#include <vidrial/abi.h>

#pragma GCC visibility push(default)

// Those of the thread that is running.
extern "C" uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace vidrial::emulator {

struct Kernel {
  void (*run)(const void* arguments);
  char* (*dynamic_shared)();
  int shared_bytes, threads, blocks_per_sm, blocks_per_cluster, compute_capability;
  bool starts_early;
};

enum class Shuffle { index, up, down, butterfly };
enum class Reduction { add, min, max, all_bits, any_bits, odd_bits };
enum class Element { bfloat16, float16, tf32, e4m3, int8 };

// One thread's operands. `a` lies in `a_words`, unless that is null. Of int8, `d` holds ints.
struct Wgmma {
  Element element;
  int cols;
  float* d;
  const uint32_t* a_words;
  uint64_t a, b;
  bool transpose_a, transpose_b, accumulate;
};

[[noreturn]] void trap();
[[noreturn]] void outside_tile(const char* what, int index, int limit);
void yield_to_blocks();
uint64_t nanoseconds();
void wait_for_earlier_kernels();
void set_registers(int count, bool grow);

uint32_t shared_offset(const void* pointer);
void* shared_pointer(uint32_t offset);
void check_write(void* at, size_t bytes);
void check_atomic(const void* at, size_t bytes, bool orders_blocks);
void fence_proxy();

void sync_warp(uint32_t mask);
uint64_t shuffle(Shuffle kind, uint32_t mask, uint64_t value, int operand, int width);
int64_t reduce(Reduction kind, uint32_t mask, int64_t value);

// With no count of threads, for all that have not exited. Returns how many conditions hold.
int named_barrier(int id, int threads, bool wait, bool condition);
void mbarrier_init(uint32_t at, int arrivals);
void mbarrier_arrive(uint32_t at, int bytes);
void mbarrier_wait(uint32_t at, int parity);

void copy_async(uint32_t to, const void* from, int size, int bytes);
void hold_for_copies(uint32_t barrier);
void wait_for_copies();
void commit_copies();
void wait_for_copy_groups(int pending);
void tma_load(uint32_t to, const abi::TensorMap& map, const int* at, uint32_t barrier);
void tma_load_im2col(uint32_t to, const abi::TensorMap& map, const abi::Traversal& traversal,
                     const int* at, const int* tap, uint32_t barrier);
void tma_store(const abi::TensorMap& map, const int* at, uint32_t from, bool adds);
void tma_commit_stores();
void tma_wait_for_store_reads();
void tma_wait_for_stores();

void cluster_arrive();
void cluster_wait();
void* map_shared_rank(const void* pointer, int rank);
void mbarrier_arrive_at_rank(uint32_t at, int rank);
void tma_multicast(uint32_t to, const abi::TensorMap& map, const int* at, uint32_t barrier,
                   uint32_t ranks);

uint32_t round_to(Element element, float low, float high);
uint32_t widen_pair(uint16_t e4m3);
void load_matrices(uint32_t* words, uint32_t row, int count, bool transposed);
void store_matrices(uint32_t row, const uint32_t* words);
void mma(Element element, float* d, const uint32_t* a, const uint32_t* b);
void wgmma(const Wgmma& operands);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace vidrial::emulator

#pragma GCC visibility pop
