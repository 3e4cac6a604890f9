// The main loop of a pass that finds the gradients of its resident rows alone. It has the shape of
// the forward's.
#pragma once

#include <vidrial/attention/backward_rows.cuh>

namespace vidrial::attention {

template <class Config>
class TwoPassConsumer : BackwardRows<Config> {
  using L = BackwardLayouts<Config>;
  using Rows = BackwardRows<Config>;
  using Rows::clear_sums, Rows::next_work, Rows::write;
  using Rows::gradients, Rows::score_gradients, Rows::scored_sum, Rows::scores, Rows::statistics,
      Rows::valued_sum, Rows::weights;
  using typename Rows::Scored, typename Rows::T, typename Rows::Valued;

 public:
  VIDRIAL_FN explicit TwoPassConsumer(const Rows& rows)
      : Rows(rows),
        scored(rows.shared.scored()),
        valued(rows.shared.valued()),
        ping_pong(rows.warpgroup) {}

  VIDRIAL_FN void run() {
    while (const Work work = next_work()) {
      run_from(work);
      if (Config::overlap_tiles) break;
    }
    Scored::Writer::wait(), Valued::Writer::wait();
  }

 private:
  // As in the forward, a step works out the weights of one tile and sums over the tile before. The
  // steps run on into the next piece of work, or else that loads while this one is written.
  VIDRIAL_FN void run_from(Work work) {
    start_scores();
    start_weight_gradients();
    differentiate(work);
    clear_sums();

    while (true) {
      const bool finished = step.last();
      if (finished && !Config::overlap_tiles) break;
      const Work next = finished ? next_work() : work;
      if (!next) break;

      advance(next);
      if (finished) {
        write(work);
        clear_sums();
      }
      work = next;
    }

    start_sums();
    finish_sums<0>();
    write(work);
  }

  // In this order the tensor cores always have a product waiting, and the operands of the sums are
  // dead before the weights' gradients take their registers.
  VIDRIAL_FN void advance(const Work& work) {
    ping_pong.wait();
    start_sums();
    start_scores();
    finish_sums<1>();
    start_weight_gradients();
    ping_pong.arrive();
    differentiate(work);
  }

  VIDRIAL_FN void start_scores() {
    // Once this product runs, it leaves little of the shared memory's bandwidth for these loads.
    scored.wait(), statistics.wait();
    step = scored.metadata().read();
    shifted = statistics.any_shift();
    gemm(scores, this->scored_operand(), Scored::unpadded(scored.tile()));
  }

  VIDRIAL_FN void start_weight_gradients() {
    valued.wait();
    if constexpr (L::sums_scored)
      gemm(gradients, this->valued_operand(), Valued::unpadded(valued.tile()));
  }

  VIDRIAL_FN void differentiate(const Work& work) {
    this->scoring.mask.prefetch(work, step);
    gemm_wait<L::sums_scored>(scores);
    if constexpr (!L::sums_scored) scored.pop_unfenced();
    const auto modified = this->adjust_scores(work, step, shifted);
    this->weigh();

    if constexpr (L::sums_scored) gemm_wait(gradients);
    if constexpr (!L::sums_valued) valued.pop_unfenced();
    Rows::differentiate(work, step, modified);

    // A sum also keeps its streamed tile, until the next step.
    if constexpr (L::sums_scored) score_gradients = convert<T>(gradients), scored.advance();
    if constexpr (L::sums_valued) weights = convert<T>(scores), valued.advance();
    statistics.advance();
    // A branch any earlier would keep the compiler from running the rest under the exponentials.
    if (!Config::resident_in_registers && step.last()) this->resident.pop_unfenced();
  }

  VIDRIAL_FN void start_sums() {
    if constexpr (L::sums_valued) {
      gemm_add(valued_sum, weights, Valued::unpadded(valued.previous_tile()).transposed());
    }
    if constexpr (L::sums_scored) {
      gemm_add(scored_sum, score_gradients, Scored::unpadded(scored.previous_tile()).transposed());
    }
  }

  template <int Later>
  VIDRIAL_FN void finish_sums() {
    if constexpr (L::sums_valued) gemm_wait<Later>(valued_sum), valued.release_previous();
    if constexpr (L::sums_scored) gemm_wait<Later>(scored_sum), scored.release_previous();
    statistics.release_previous();  // all that was loaded from it has gone into the sums
  }

  PipelineConsumer<typename Scored::Stream> scored;
  PipelineConsumer<typename Valued::Stream> valued;
  const PingPong<Arch::has_wgmma ? Config::warpgroups : 1> ping_pong;
  Step step;
  bool shifted;
};

}  // namespace vidrial::attention
