// The chunked form of a matrix state. Within a chunk, let G be the running sum of the log decays, S the state before
// it, and D[t][s] = exp(G[t] - G[s]) for s <= t. With a row of Q, K, V, U and O for each position:
//
//   U = T (V - exp(G) K Sᵀ)      T = (1 + the part of rate D K Kᵀ below the diagonal)⁻¹ rate
//   O = exp(G) Q Sᵀ + P U        P = D Q Kᵀ
//   S becomes exp(G[last]) S + (D[last] U)ᵀ K
//
// Products with D and with a vector are element by element. Without the delta rule, U is just rate V.
#pragma once
#include "storage.cuh"

constexpr u32 kChunkRows = 16;

// How a span is cut. A chunk ends wherever a slot may need the state: at a multiple of 16 positions, before the drafts,
// and after each draft. A step has no more drafts than it can have spans, so at most rows / 16 + 3 spans chunks.
class Chunks {
 public:
  MPKC_INLINE Chunks(const Context& c, u32 span)
      : span_(c.table.spans(0)[span]), drafts_(c.table.sequences()[span].drafts) {}

  MPKC_INLINE u32 count() const { return ceil_div(lead() + span_.rows - drafts_, kChunkRows) + drafts_; }

  // The step's row at which a chunk starts. The one after the last starts where the span ends.
  MPKC_INLINE u32 first_row(u32 chunk) const {
    const bool is_known = chunk + drafts_ < count();
    return span_.first_row + (is_known ? larger(chunk * kChunkRows, lead()) - lead() : span_.rows + chunk - count());
  }

 private:
  MPKC_INLINE u32 lead() const { return span_.position % kChunkRows; }

  const Span span_;
  const u32 drafts_;
};

// What a chunk needs besides the state, with the chunks of all spans numbered through. Matrices are BF16. A tile is 16
// rows by 16 columns as four 8x8 blocks: both upper ones, and then both lower ones. Rows past the chunk's last have the
// rate 0, so they change nothing.
template <class S>
struct Records {
  using Tile = u32[4][32];

  struct OfKeyHead {
    Tile keys[S::kKeySize / 16], queries[S::kKeySize / 16];
  };

  struct OfHead {
    Tile t, p;
    float from_start[kChunkRows], to_end[kChunkRows];  // exp(G) and D[last]
    u32 values[S::kValueSize / 16][32][4];             // each lane's operand A of Vᵀ, or without the delta rule of Uᵀ
  };

  struct OfChunk {
    OfKeyHead key_heads[S::kKeyHeads];
    OfHead heads[S::kHeads];
  };

  static MPKC_INLINE OfChunk& of(const Context& c, u32 chunk) {
    return reinterpret_cast<OfChunk*>(S::Records::at(c.at_row(0), 0))[chunk];
  }
};
