// Thread block clusters: blocks that run at the same time, and reach one another's shared memory.
#pragma once

#include <vidrial/core/copy.cuh>

namespace vidrial {

// A shared view in the block of some rank.
template <class View>
struct PeerView {
  View view;
  int rank;
};

// Blocks is the Config's `blocks_per_cluster`. They are neighbours along x. With 1, all of this
// works on any GPU, so one source serves with and without clusters.
template <int Blocks>
struct Cluster {
  static VIDRIAL_FN unsigned rank() { return blockIdx.x % Blocks; }
  static VIDRIAL_FN unsigned index() { return blockIdx.x / Blocks; }
  static VIDRIAL_FN unsigned count() { return gridDim.x / Blocks; }

  // As __syncthreads, for all its threads. A block may touch a peer only after such a barrier, and
  // must not exit while a peer may still touch it.
  static VIDRIAL_FN void sync() {
    if constexpr (Blocks > 1) arch::cluster_arrive(), arch::cluster_wait();
    else __syncthreads();
  }

  // A faster one, after which peers see this block's new barriers but not its other writes.
  static VIDRIAL_FN void sync_after_init() {
    if constexpr (Blocks > 1) arch::cluster_arrive_after_init();
    __syncthreads();
    if constexpr (Blocks > 1) arch::cluster_wait();
  }

  // Distributed shared memory: the same object in the block of this rank, which may be this one.
  template <class T>
  static VIDRIAL_FN T* map(T* shared, int rank) {
    if constexpr (Blocks > 1) return static_cast<T*>(arch::map_shared_rank(shared, rank));
    else return shared;
  }

  // The same for a shared view. `load` and `store` take the result.
  template <class T, int Rows, int Cols, class Offsets, int Swizzle>
  static VIDRIAL_FN auto map(SharedView<T, Rows, Cols, Offsets, Swizzle> view, int rank) {
    if constexpr (Blocks > 1) return PeerView<decltype(view)>{view, rank};
    else return view;
  }
};

namespace detail {

// Calls f(the vectors' width, registers, memory) for each vector of a fragment.
template <class P, class T, class View, class F>
VIDRIAL_FN void for_each_peer_vector(T* values, PeerView<View> peer, F&& f) {
  static_assert(P::rows == View::rows && P::cols == View::cols,
                "a fragment and a shared view must have the same rows and columns");
  constexpr int width = shared_vector_width<T, P, View>;
  for_each_vector<width, P>(values, [&](T* registers, Place p) {
    void* memory = arch::map_shared_rank(shared_pointer<T>(peer.view, p), peer.rank);
    f(Int<width>{}, registers, static_cast<remove_const_t<T>*>(memory));
  });
}

}  // namespace detail

template <class T, class P, int Rows, int Cols, class Offsets, int Swizzle>
VIDRIAL_FN void load(Fragment<T, P>& x,
                     PeerView<SharedView<T, Rows, Cols, Offsets, Swizzle>> from) {
  detail::for_each_peer_vector<P>(x.values, from, []<int Width>(Int<Width>, T* to, const T* at) {
    detail::read_vector<Width>(to, at);
  });
}

template <class T, class P, int Rows, int Cols, class Offsets, int Swizzle>
VIDRIAL_FN void store(PeerView<SharedView<T, Rows, Cols, Offsets, Swizzle>> to,
                      const Fragment<T, P>& x) {
  detail::for_each_peer_vector<P>(x.values, to, []<int Width>(Int<Width>, const T* from, T* at) {
    detail::write_vector<Width>(at, from);
  });
}

}  // namespace vidrial
