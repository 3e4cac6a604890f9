// Which tiles of columns a block visits for its rows. The producer iterates from the last tile to
// the first, and tells the consumers where they are in each stage's metadata.
#pragma once

#include <vidrial/attention/variants/mask_blocks.cuh>

namespace vidrial::attention {

// The 64 rows that a warpgroup works on. A false one says that the block has no more work.
struct Work {
  int batch = 0, head = 0, row = -1;

  VIDRIAL_FN explicit operator bool() const { return row >= 0; }
  // A copy that the compiler knows to be the same in every lane.
  VIDRIAL_FN Work read() const { return {batch, head, uniform(row)}; }
};

// One tile of columns.
class Step {
 public:
  Step() = default;
  VIDRIAL_FN Step(int col, bool mixed, bool last) : word(col | mixed << 1 | last) {}

  VIDRIAL_FN int col() const { return word & ~3; }
  VIDRIAL_FN bool mixed() const { return word & 2; }  // whether the mask alters it
  VIDRIAL_FN bool last() const { return word & 1; }

  // Work that spans several query heads ends with the last one's last tile.
  VIDRIAL_FN Step of_head(int query_head, bool last_head) const {
    Step step(col(), mixed(), last() && last_head);
    return step.head = query_head, step;
  }

  VIDRIAL_FN Step read() const {
    Step step = *this;
    return step.word = uniform(word), step;
  }

  int head;  // of the queries

 private:
  int word;
};

// Every tile from column `begin` to `end`. Rows that see nothing still take one tile, which is
// wholly hidden, and so get their zeros.
template <int Rows, int Cols>
class DenseTileIterator {
 public:
  VIDRIAL_FN DenseTileIterator(const BlockKinds&, const Work&, int begin, int end)
      : first(begin / Cols), tile(max(first + 1, ceil_div(end, Cols))) {}

  VIDRIAL_FN Step next() { return --tile, Step(tile * Cols, false, tile == first); }

  // Whether the tile at `col` is among those of an iterator over these columns.
  static VIDRIAL_FN bool spans(Range cols, int col) {
    return cols.begin < col + Cols && (col < cols.end || col <= cols.begin);
  }

 private:
  int first, tile;
};

// Of those, the tiles in which the mask keeps something. Each lane looks up one tile at a time.
template <int Rows, int Cols>
class SparseTileIterator {
 public:
  VIDRIAL_FN SparseTileIterator(const BlockKinds& kinds, const Work& work, int begin, int end)
      : kinds(&kinds), work(work), first(begin / Cols), top(ceil_div(end, Cols) + warp_threads) {
    look_ahead();
  }

  VIDRIAL_FN Step next() {
    if (!kept) return {first * Cols, true, true};
    const int lane = __ffs(kept) - 1, tile = top - 1 - lane;
    const bool mixed = altered >> lane & 1;
    kept &= kept - 1;
    look_ahead();
    return {tile * Cols, mixed, !kept};
  }

  static VIDRIAL_FN bool spans(Range cols, int col) {
    return cols.begin < col + Cols && col < cols.end;
  }
  static VIDRIAL_FN int kind(const BlockKinds& kinds, const Work& work, int col) {
    return kind_of_tile<Rows, Cols>(kinds.matrix(work.batch, work.head), {work.row, col});
  }

 private:
  VIDRIAL_FN void look_ahead() {
    while (!kept && top - warp_threads > first) {
      top -= warp_threads;
      const int tile = top - 1 - lane_index();
      const int found = tile < first ? 0 : kind(*kinds, work, tile * Cols);
      kept = lanes_where(found & keeps), altered = lanes_where(found & alters);
    }
  }

  const BlockKinds* kinds;
  Work work;
  int first, top;
  uint32_t kept = 0, altered = 0;
};

}  // namespace vidrial::attention
