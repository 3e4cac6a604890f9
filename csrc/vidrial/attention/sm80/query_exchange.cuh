// How the queries' gradient moves without TMA: dS between the warps, and each warpgroup's piece
// from its registers to the sums. One thread waits for the block's turn, and another passes it on.
#pragma once

#include <vidrial/attention/query_gradient.cuh>

namespace vidrial::attention {

template <class Queries>
class MultistageQueryExchange {
 public:
  struct Shared {
    typename Queries::ScoreGradients score_gradients[2];

    VIDRIAL_FN void init(int /*warps*/) {}
  };

  VIDRIAL_FN MultistageQueryExchange(Shared& shared, const typename Queries::Tensors& tensors)
      : shared(shared), tensors(tensors) {}

  // At the start of a step. If one warp waits for the turn here, the others need not wait for
  // memory at the barrier. Only narrow heads have the registers for that.
  template <class Rows>
  VIDRIAL_FN void begin(const Rows& rows, const Work& work, Step step) const {
    if (!waits_early || warp_index() != 0) return;
    const auto& policies = rows.scoring.variants;
    wait_for(Queries::turn_of(policies, work, step),
             Queries::slot_of(tensors, policies, work, step, 0));
    __syncwarp();
  }

  // The whole block calls it, with its `rows` at the end of a step. It includes a sync_copies.
  template <class Rows>
  VIDRIAL_FN void add(Rows& rows, const Work& work, Step step) {
    const int warpgroup = rows.warpgroup;
    auto& score_gradients = shared.score_gradients[latest ^= 1];
    store(score_gradients.view().template row_group<mma_rows>(warpgroup), rows.score_gradients);

    const auto& policies = rows.scoring.variants;
    const Work job{work.batch, work.head, work.row - warpgroup * mma_rows};
    const Turn turn = Queries::turn_of(policies, job, step);
    const auto slot = Queries::slot_of(tensors, policies, job, step, warpgroup);
    if constexpr (!waits_early) wait_for(turn, slot);
    sync_copies();
    release(job);
    held = turn.adds && !turn.last ? slot.semaphore - warpgroup : -1;

    float* const sums = tensors.sums.global().matrix(slot.head).from(slot.line).origin;
    typename Queries::Piece piece, sum;
    fill(sum, -0.f);
    if (turn.follows()) Queries::add_sum(sum, sums);  // its loads run under the product
    Queries::multiply(piece, score_gradients, rows.resident, warpgroup);
    for_each_element<typename Queries::Piece::Partition>([&](Element e) { piece[e] += sum[e]; });
    if (turn.last) Queries::write(tensors, Queries::tile_of(policies, job, step), piece, warpgroup);
    else if (turn.adds) Queries::store_sum(sums, piece);
    __syncwarp();
    if (step.last()) __syncthreads(), release(job);
  }

 private:
  static constexpr bool waits_early = Queries::width == 64;

  VIDRIAL_FN void wait_for(Turn turn, typename Queries::Slot slot) const {
    if (!turn.follows() || threadIdx.x != 0) return;
    const Semaphore semaphore(tensors.semaphores, slot.semaphore);
    semaphore.wait_for(turn.previous);
    if (turn.last) semaphore.clear();
  }

  // Once a barrier has followed the stores.
  VIDRIAL_FN void release(const Work& job) {
    if (held >= 0 && threadIdx.x == warp_threads)
      Semaphore(tensors.semaphores, held).release(job.row);
    held = -1;
  }

  Shared& shared;
  const typename Queries::Tensors& tensors;
  int latest = 0, held = -1;
};

}  // namespace vidrial::attention
