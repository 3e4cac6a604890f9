// The main loop of the pass that finds all three gradients, with five matrix products a step.
#pragma once

#include <vidrial/attention/backward_rows.cuh>

namespace vidrial::attention {

template <class Config>
class FusedConsumer : BackwardRows<Config> {
  using L = BackwardLayouts<Config>;
  using Rows = BackwardRows<Config>;
  using Rows::gradients, Rows::resident, Rows::score_gradients, Rows::scored_sum, Rows::scores,
      Rows::statistics, Rows::valued_sum, Rows::warpgroup, Rows::weights;
  using typename Rows::Scored, typename Rows::T, typename Rows::Valued;

 public:
  VIDRIAL_FN explicit FusedConsumer(const Rows& rows)
      : Rows(rows),
        q(rows.shared.scored()),
        d_out(rows.shared.valued()),
        ping_pong(rows.warpgroup),
        exchange(rows.shared.exchange(), rows.warpgroup) {}

  // A step sums over one tile, and works out dS of the next while the other warpgroup multiplies.
  // Each barrier is tried well before it is waited for.
  VIDRIAL_FN void run() {
    while (const Work work = this->next_work()) {
      wait_for_queries(false);
      ping_pong.wait();
      start_scores();
      differentiate(work, false);
      this->clear_sums();

      bool has_piece = !lags();
      for (; !step.last(); has_piece = true) {
        const bool q_loaded = q.try_wait() & statistics.try_wait(), free = exchange.try_wait();
        ping_pong.wait();
        exchange.start(piece, resident, lags());
        wait_for_queries(q_loaded);
        exchange.wait(free || !has_piece);
        add_to_sums(has_piece);
        const bool d_out_loaded = d_out.try_wait();
        start_scores();
        release_previous(has_piece);
        differentiate(work, d_out_loaded);
      }
      finish(has_piece);
    }
    Scored::Writer::wait(), Valued::Writer::wait();
  }

 private:
  // When the first warpgroup takes the tensor cores, the second is still working out its dS. So the
  // first finds its piece of dQ a step later, and dS needs no barrier between them but the
  // ping-pong.
  VIDRIAL_FN bool lags() const { return warpgroup == 0; }

  VIDRIAL_FN void wait_for_queries(bool done) {
    if (!done) [[unlikely]]
      q.wait(), statistics.wait();
    step = q.metadata();
    shifts = statistics.own_shifts();
  }

  VIDRIAL_FN void start_scores() {
    gemm(scores, this->scored_operand(), Scored::unpadded(q.tile()));
  }

  VIDRIAL_FN void differentiate(const Work& work, bool d_out_loaded) {
    d_out.wait(d_out_loaded);
    gemm(gradients, this->valued_operand(), Valued::unpadded(d_out.tile()));
    ping_pong.arrive();

    step = step.read();
    this->scoring.mask.prefetch(work, step);
    const bool shifted = any_lane(shifts);
    if (lags()) sync_warpgroup(0);  // its piece has read the dS that this step replaces
    gemm_wait<1>(scores);
    const auto modified = this->adjust_scores(work, step, shifted);
    this->weigh();
    gemm_wait(gradients);
    Rows::differentiate(work, step, modified);
    score_gradients = convert<T>(gradients), weights = convert<T>(scores);
    exchange.share(score_gradients);
    q.advance(), d_out.advance(), statistics.advance();
  }

  // The piece leaves its registers while these two products run. Their operands must be dead before
  // the next scores start, or the registers run out.
  VIDRIAL_FN void add_to_sums(bool has_piece) {
    gemm_add(valued_sum, weights, Valued::unpadded(d_out.previous_tile()).transposed());
    gemm_add(scored_sum, score_gradients, Scored::unpadded(q.previous_tile()).transposed());
    gemm_wait<2>(piece);
    if (has_piece) exchange.finish(piece, this->results.queries);
    gemm_wait(valued_sum), gemm_wait(scored_sum);
  }

  VIDRIAL_FN void release_previous(bool has_piece) {
    d_out.release_previous();
    if (has_piece) exchange.pop();
    q.release_previous(), statistics.release_previous();
  }

  // The sums of a job's last tile, the piece that lags, and the results.
  VIDRIAL_FN void finish(bool has_piece) {
    ping_pong.wait(), ping_pong.arrive();
    exchange.start(piece, resident, lags());
    exchange.wait(!has_piece);
    add_to_sums(has_piece);
    release_previous(has_piece);
    ping_pong.wait(), ping_pong.arrive();
    if (lags()) exchange.start(piece, resident, 0), gemm_wait(piece);
    const Work done = resident.metadata();  // which spares the loop its registers
    arch::fence_shared_for_async(), resident.pop_all();
    if (lags()) exchange.wait(false), exchange.finish(piece, this->results.queries), exchange.pop();
    this->write(done);
  }

  PipelineConsumer<typename Scored::Stream> q;
  PipelineConsumer<typename Valued::Stream> d_out;
  const PingPong<2> ping_pong;
  typename L::Exchange exchange;
  typename L::Queries::Piece piece;
  Step step;
  int shifts;
};

}  // namespace vidrial::attention
