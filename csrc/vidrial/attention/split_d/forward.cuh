// The forward's step for Split-D. One pipeline has the chunks of the keys, and then of the values.
#pragma once

#include <vidrial/attention/forward_rows.cuh>

namespace vidrial::attention {

template <class Config>
struct SplitDForward {
  using L = ForwardLayouts<Config>;
  using Head = typename L::Head;
  // Or else each step loads them again.
  static constexpr bool resident_queries = Config::query_stages >= Head::chunks;

  // The producer calls push_queries(wanted, first column, reuse) and push_mask() in their turn.
  template <class Producer, class Location, class F, class G>
  static VIDRIAL_FN void push_step(Producer& chunks, const typename L::Keys& k,
                                   const typename L::Values& v, const Location& tile, int head,
                                   Step step, bool first, F&& push_queries, G&& push_mask) {
    const auto push = [&](const auto& tensor, int col) {
      if constexpr (Config::parts > 1)
        push_parts<Config::parts>(chunks, tensor, tile.keys, {tile.batch, head, tile.key, col},
                                  step);
      else L::Source::push(chunks, tensor, tile, head, step, Reuse::likely, col);
    };
    for_each_chunk<Head>([&](int col) {
      push(k, col);
      push_queries(first || !resident_queries, col, Reuse::likely);
    });
    push_mask();
    for_each_chunk<typename L::Value, true>([&](int col) { push(v, col); });
  }

  static VIDRIAL_FN void consume(ForwardRows<Config> rows) {
    PipelineConsumer<typename L::KeyPipeline> chunks(rows.shared.keys());
    // One warpgroup's softmax runs at a time, and so under the products of the other.
    const PingPong<Config::ping_pong ? Config::warpgroups : 1> ping_pong(rows.warpgroup);
    while (const auto work = rows.next_work()) {
      rows.softmax.clear(), fill(rows.output, 0.f);
      for (bool last = false; !last;) {
        chunks.wait();
        const Step step = chunks.metadata().read();
        last = step.last();
        rows.scoring.mask.prefetch(work, step);
        multiply_chunks<Config, Head>(rows.scores, rows.queries, chunks, resident_queries && !last);
        ping_pong.wait();
        rows.find_scores(work, step);
        rows.softmax.extend(rows.scores), rows.softmax.rescale(rows.output);
        rows.drop_weights(work, step);
        ping_pong.arrive();
        add_chunks<Config>(rows.output, rows.scores, chunks);
      }
      rows.write(work, rows.softmax);
    }
  }
};

}  // namespace vidrial::attention
