// What the warps of a tiled product share: its arguments, and the queue of tiles between them.
#pragma once

#include "../../common/ring.cuh"
#include "../product.cuh"
#include "sizes.cuh"

namespace moray::tiled {

// What the blocks of an expert layer tell each other. It is all zero between launches.
struct Progress {
  unsigned claimed_tiles;
  int finished_tiles[kMaxExperts];  // of the first product
};

struct Arguments {
  RingShape ring;
  int products;
  Product product[2];  // the second reads the first's results
  Divisor columns[2];  // tiles across each matrix's rows
  Divisor tokens;      // the most in a tile
  Progress* progress;  // null for a single product
  int early_experts;   // the last so many take every token, and need not wait for the router
};

// Some of an expert's tokens, by some of its panels. A stage holds [chunk][token] activations, then [panel][chunk]
// weights.
struct alignas(16) Tile {
  int product, expert, first_panel, panels;
  int tokens;  // zero when no tiles are left
  int chunks, stage_chunks, weights_offset;
};

// The swizzle that wgmma expects; it also keeps ldmatrix free of bank conflicts.
MORAY_INLINE int activation_offset(int token, int piece) { return token * kTokenBytes + (piece ^ token % 8) * 16; }

// A block's tiles, numbered from 0. Each takes one phase of its place's two barriers.
struct Queue {
  static constexpr int kPlaces = 4;
  enum Event { kPlanned, kFinished };
  struct Place {
    Tile tile;
    int output_rows[kMaxTokens];  // negative past the tokens
  } places[kPlaces];
  uint64_t barriers[kPlaces][2];

  MORAY_INLINE Place& operator[](unsigned n) { return places[n % kPlaces]; }
  MORAY_INLINE Barrier barrier(Event event, unsigned n) const {
    return {shared_address(&barriers[n % kPlaces][event])};
  }

  // The rest are called by whole warps.
  MORAY_INLINE void announce(Event event, unsigned n) const { barrier(event, n).arrive(); }
  MORAY_INLINE void wait_until(Event event, unsigned n) const { barrier(event, n).wait(n / kPlaces % 2); }

  MORAY_INLINE bool has_happened(Event event, unsigned n) const {
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(barrier(event, n).address), "r"(n / kPlaces % 2)
                 : "memory");
    return __all_sync(kAllLanes, done);
  }

  // What steers a loop goes to the uniform registers.
  MORAY_INLINE Tile take(unsigned n) {
    wait_until(kPlanned, n);
    Tile tile = (*this)[n].tile;
    for (int* each : {&tile.product, &tile.panels, &tile.tokens, &tile.chunks, &tile.stage_chunks}) {
      *each = same_in_warp(*each);
    }
    return tile;
  }
};

}  // namespace moray::tiled
