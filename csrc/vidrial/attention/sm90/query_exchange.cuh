// How the queries' gradient moves on Hopper: dS between the warpgroups, and each one's piece to a
// spare warp, which adds it to the sums by TMA when its turn comes.
#pragma once

#include <vidrial/attention/query_gradient.cuh>

namespace vidrial::attention {

// Each consumer warpgroup holds one, and has a spare warp with a Writer.
template <class Queries>
class QueryExchange {
  static constexpr int warpgroups = Queries::warpgroups;
  using Piece = typename Queries::Piece;
  using Tile = typename Queries::Sums::Tile;

  struct StageMetadata {
    Turn turn;
    QueryTile tile;
  };

 public:
  // A spare warp fills a stage with the step's turn, and before the last turn with the sum so far.
  // Its warpgroup hands the stage back with the piece in it.
  struct Shared {
    typename Queries::ScoreGradients score_gradients[2];
    Pipeline<Tile, warpgroups, StageMetadata> pieces;

    VIDRIAL_FN void init(int /*warps*/) { pieces.init(warpgroup_threads / warp_threads); }
  };

  VIDRIAL_FN QueryExchange(Shared& shared, int warpgroup)
      : shared(shared), pieces(shared.pieces, warpgroup), warpgroup(warpgroup) {}

  template <class ScoreGradients>
  VIDRIAL_FN void share(const ScoreGradients& own) {
    store(shared.score_gradients[latest ^= 1].view().template row_group<mma_rows>(warpgroup), own);
    arch::fence_shared_for_async();
  }

  // With dS of the latest step, or with a `lag` of 1 of the step before.
  template <class Resident>
  VIDRIAL_FN void start(Piece& piece, const Resident& resident, int lag) {
    Queries::multiply(piece, shared.score_gradients[latest ^ lag], resident, warpgroup);
  }

  VIDRIAL_FN bool try_wait() const { return pieces.try_wait(); }
  VIDRIAL_FN void wait(bool done) { pieces.wait(done), last = pieces.metadata().turn.last; }
  VIDRIAL_FN void pop() { pieces.pop_unfenced(); }

  VIDRIAL_FN void finish(Piece& piece, const typename Queries::Tensors& tensors) {
    float* const lines = shared.pieces.tiles[warpgroup].data;
    if (last) [[unlikely]] {
      const auto& [turn, tile] = pieces.metadata();
      if (turn.follows()) Queries::add_sum(piece, lines);
      Queries::write(tensors, tile, piece, warpgroup);
    } else {
      Queries::store_sum(lines, piece);
    }
    __syncwarp();
  }

  // Its elected lane does the work. A sum is released a step late, so as not to wait for TMA.
  class Writer {
   public:
    VIDRIAL_FN Writer(Shared& shared, const typename Queries::Tensors& tensors, int warpgroup)
        : shared(shared), tensors(tensors), warpgroup(warpgroup) {}

    template <class Policies>
    VIDRIAL_FN void take(const Policies& policies, const typename Policies::Assignment& job,
                         Step step) {
      const Turn turn = Queries::turn_of(policies, job, step);
      const int own = job.row;
      const auto tile = shared.pieces.tiles[warpgroup].view();
      arch::Barrier& full = shared.pieces.full[warpgroup];
      const bool loads = turn.last && turn.follows();

      arch::tma_wait_for_store_reads();
      if (arch::elect_one()) {
        shared.pieces.metadata[warpgroup] = {turn, Queries::tile_of(policies, job, step)};
        full.arrive_expecting(loads ? tensors.sums.bytes : 0);
      }
      release(own);

      const auto slot = Queries::slot_of(tensors, policies, job, step, warpgroup);
      const int corner[] = {slot.head, slot.line, 0};
      const Semaphore semaphore(tensors.semaphores, slot.semaphore);
      if (turn.follows()) semaphore.wait_for(turn.previous), arch::fence_global_for_async();
      __syncwarp();
      if (loads && arch::elect_one())
        semaphore.clear(), tensors.sums.load(tile, corner, full, Reuse::never);

      shared.pieces.empty[warpgroup].wait(parity), parity ^= 1;
      arch::fence_shared_for_async();
      if (!turn.adds || turn.last) return;
      if (arch::elect_one())
        turn.follows() ? tensors.sums.add(corner, tile) : tensors.sums.store(corner, tile);
      held = slot.semaphore;
      if (step.last()) release(own);
    }

   private:
    VIDRIAL_FN void release(int own) {
      if (held < 0) return;
      arch::tma_wait_for_stores(), arch::fence_global_for_async();
      if (arch::elect_one()) Semaphore(tensors.semaphores, held).release(own);
      held = -1;
    }

    Shared& shared;
    const typename Queries::Tensors& tensors;
    const int warpgroup;
    int parity = 0, held = -1;  // the semaphore of the sum that TMA is adding to
  };

 private:
  Shared& shared;
  PipelineConsumer<decltype(Shared::pieces), warpgroups> pieces;
  const int warpgroup;
  int latest = 0;
  bool last;
};

}  // namespace vidrial::attention
