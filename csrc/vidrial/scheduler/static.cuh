// Static tile schedulers assign the tiles of many problems to a persistent grid, with no counter in
// memory. Each block calls next() until it gives a false Job. A grid of at most problems * tiles
// blocks leaves no block without one.
#pragma once

#include <vidrial/core/layout.cuh>

namespace vidrial {

struct Job {
  int problem = -1, tile = 0;

  constexpr VIDRIAL_FN explicit operator bool() const { return problem >= 0; }
};

// Orders a grid in bands of `height` rows, each column by column. Tiles that run at the same time
// then lie in few rows and few columns.
constexpr VIDRIAL_FN Place rasterize(unsigned index, unsigned height, unsigned rows,
                                     unsigned cols) {
  const unsigned top = index / (height * cols) * height, within = index - top * cols;
  const unsigned tall = rows - top < height ? rows - top : height;
  return {int(top + within % tall), int(within / tall)};
}

// For tiles of equal cost. A problem's tiles run at the same time, and so share the L2 cache.
class InOrderScheduler {
 public:
  constexpr VIDRIAL_FN InOrderScheduler(unsigned problems, unsigned tiles, unsigned block,
                                        unsigned blocks)
      : problems(problems), tiles(tiles), blocks(blocks), index(block) {}

  constexpr VIDRIAL_FN Job next() {
    const unsigned problem = index / tiles, tile = index % tiles;
    index += blocks;
    return problem < problems ? Job{int(problem), int(tile)} : Job{};
  }

 private:
  unsigned problems, tiles, blocks, index;
};

// Tiles whose cost grows with their number, in the order for blocks that each take the next when
// they come free. A problem's tiles go together, longest first, and so share the L2 cache. The last
// few problems go as one, so that the shortest tiles fill the gaps.
constexpr VIDRIAL_FN Job lpt_order(unsigned index, unsigned problems, unsigned tiles,
                                   unsigned blocks) {
  const unsigned wanted = (3 * blocks / 2 + tiles - 1) / tiles;
  const unsigned last = wanted < problems ? wanted : problems, early = (problems - last) * tiles;
  if (index < early) return {int(index / tiles), int(tiles - 1 - index % tiles)};
  const unsigned rank = (index - early) / last, problem = problems - last + (index - early) % last;
  return rank < tiles ? Job{int(problem), int(tiles - 1 - rank)} : Job{};
}

// For tiles that each wait for the one before. Some problems take turns, which gives a tile a head
// start on the next. Those that are left over join the last group.
constexpr VIDRIAL_FN Job interleaved_order(unsigned index, unsigned problems, unsigned tiles,
                                           unsigned together) {
  if (index >= problems * tiles) return {};
  unsigned first = index / tiles / together * together;
  if (first && first + together > problems) first -= together;
  const unsigned count = first + 2 * together > problems ? problems - first : together;
  const unsigned within = index - first * tiles;
  return {int(first + within % count), int(within / count)};
}

// For tiles whose cost grows evenly with their number, as under a causal mask. Most problems go in
// order, a long tile paired with a short one. The last few go singly, longest first, to fill
// the gaps. Rounds run over the blocks left to right, then right to left, so that this slope
// cancels.
class BalancedScheduler {
 public:
  constexpr VIDRIAL_FN BalancedScheduler(unsigned problems, unsigned tiles, unsigned block,
                                         unsigned blocks)
      : problems(problems), tiles(tiles), block(block), blocks(blocks) {
    const unsigned wanted_singly = (3 * blocks / 2 + tiles - 1) / tiles;
    paired = problems > wanted_singly ? problems - wanted_singly : 0;
    paired -= paired * tiles % 2;
  }

  constexpr VIDRIAL_FN Job next() {
    const unsigned turn = round * blocks + (round % 2 ? blocks - 1 - block : block);
    const unsigned pairs = paired * tiles / 2;
    if (turn < pairs) {
      const Job job = folded(2 * turn + half);
      round += half, half ^= 1;
      return job;
    }
    ++round;
    const unsigned rank = (turn - pairs) / (problems - paired);
    const unsigned problem = paired + (turn - pairs) % (problems - paired);
    return rank < tiles ? Job{int(problem), int(tiles - 1 - rank)} : Job{};
  }

 private:
  // Last, first, second last, second, ... With an odd count every other problem runs backwards,
  // which pairs the middle tiles with each other.
  constexpr VIDRIAL_FN Job folded(unsigned index) const {
    const unsigned problem = index / tiles;
    const unsigned place = problem * tiles % 2 ? tiles - 1 - index % tiles : index % tiles;
    return {int(problem), int(place % 2 ? place / 2 : tiles - 1 - place / 2)};
  }

  unsigned problems, tiles, block, blocks;
  unsigned paired = 0, round = 0, half = 0;
};

}  // namespace vidrial
