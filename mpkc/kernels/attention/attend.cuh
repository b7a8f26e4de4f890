// Attention of one group of query heads over one split of each row's cache. The ring brings the positions before the
// row's span. The keys and values of the span's rows, up to the row's own, go to the tensor cores from shared memory.
// A cache that an earlier layer has written holds those too, so there the ring brings all.
#pragma once
#include "commands.cuh"
#include "formula.cuh"
#include "attention/attend_round.cuh"
#include "attention/softmax.cuh"

template <class S>
struct Attend : Task {
  using Cache = typename S::Cache;
  using Split = Splitting<S>;

  static constexpr u32 kSize = Cache::kPaddedSize;
  static constexpr u32 kHeads = S::kGroupHeads;
  static constexpr u32 kGroups = S::Queries::kVectors / kHeads;
  static constexpr u32 kHeadsPerCacheHead = S::Queries::kVectors / Cache::kHeads;
  static constexpr u32 kPieceChunks = Cache::kPieceChunks;
  // The values of a large head do not fit one warp's registers, so several warps share them.
  static constexpr bool kSuitsFourWarps = Cache::kPaddedValueSize % 64 == 0 && kPieceChunks <= 2;
  static constexpr u32 kWarpsPerChunk = Cache::kIsWide                                    ? 4
                                        : kMovableRegisters                               ? (kSize > 128 ? 2 : 1)
                                        : kSize > 128 && kSuitsFourWarps                  ? 4
                                        : kSize > 64 && Cache::kPaddedValueSize % 32 == 0 ? 2
                                                                                          : 1;
  static constexpr u32 kValueSize = Cache::kPaddedValueSize / kWarpsPerChunk;
  static constexpr u32 kRoundChunks = kWarps / kWarpsPerChunk;
  static_assert(kRoundChunks % kPieceChunks == 0);

  struct Inputs {
    u16 queries[8 * kSize];
    // The keys of 16 rows, and then their values. For spans of one row, just 8 rows: the key, and then the value.
    u16 own[(S::kLongSpans ? Cache::kVectors * kChunkTokens : 8) * kSize];
  };

  struct alignas(16) Partial {
    float weighted[Cache::kPaddedValueSize], largest, weight;
  };
  using Partials = Partial[kRoundChunks][kHeads];

  // A wide head has no room for both, so its partial results take the place of its inputs.
  static constexpr u32 kPartialsOffset = Cache::kIsWide ? 0 : sizeof(Inputs);
  using Scratch = char[larger(sizeof(Inputs), kPartialsOffset + sizeof(Partials))];

  static MPKC_INLINE void produce(RingProducer& ring, const Context& task, u32 unit, u32) {
    if constexpr (S::kSharesSpans) {
      if (task.is_in_rounds()) return AttendRound<S>::produce(ring, task, unit);
    }
    // How far the spans have moved is known only when the step before has ended.
    constexpr bool kReadsSpans = S::kRows > 1 && !Cache::kIsCallers;
    if constexpr (kReadsSpans) ring.wait_for_earlier_steps(task);
#pragma unroll 1
    for (u32 row = 0, earlier_splits = 0; row < task.rows(); ++row) {
      const Context c = task.at_row(row);
      const Share share(c, unit, earlier_splits);
      earlier_splits += share.splits;
      if (share.idle()) continue;
      const u32 end = streamed_end(c), stride = share.splits * Cache::kPieceTokens;
      const u32 first = window_start(c) + share.split * Cache::kPieceTokens;
      if (kReadsSpans && !ring.is_in_step(c)) return;
#pragma unroll 1
      for (u32 start = first; start < end && !ring.stopped(); start += stride) {
        if constexpr (Cache::kIsCallers) {
          const u32 head = share.cache_head(), bytes = smaller(Cache::kPieceTokens, end - start) * Cache::kVectorBytes;
          ring.copy_halves<Cache::kHalfBytes>(Cache::keys(c, head, start), Cache::values(c, head, start), bytes);
        } else {
          // The last chunk may race with the writes of the span's own positions. `Chunk` ignores that part.
          const char* piece = Cache::group(c, share.cache_head(), start);
          ring.wait_for_earlier_steps(c);
          const u32 chunks = smaller(kPieceChunks, ceil_div(end - start, kChunkTokens));
          Piece<Cache>::produce(ring, piece, chunks, Reuse::kReadOnce);
        }
      }
    }
  }

  static MPKC_INLINE void run(RingConsumer& ring, const Context& task, u32 unit, u32) {
    if constexpr (S::kSharesSpans) {
      static_assert(sizeof(typename AttendRound<S>::Scratch) <= S::Entry::kScratchBytes);
      if (task.is_in_rounds()) return AttendRound<S>::run(ring, task, unit);
    }
    if (task.entry == Entry::kSingle) {
      if (const Share share(task, unit, 0); !share.idle()) attend(ring, task, share);
      return;
    }
    // Each lane looks at one row, so the rows of which this unit has no split are passed over at once.
#pragma unroll 1
    for (u32 first = 0, before = 0; first < task.rows(); first += 32) {
      const Context own = task.at_row(smaller(first + lane(), task.rows() - 1));
      const u32 splits = Split::splits(own);
      u32 through = splits;
#pragma unroll
      for (u32 distance = 1; distance < smaller(32, S::kRows); distance *= 2) {
        const u32 earlier = shuffle_word(through, (lane() - distance) % 32);
        through += lane() >= distance ? earlier : 0;
      }
      const u32 earlier_splits = before + through - splits;
      const bool is_busy = first + lane() < task.rows() && !Share(own, unit, earlier_splits).idle();
      before += shuffle_word(through, 31);
#pragma unroll 1
      for (u32 busy_rows = ptx::warp_sum(u32(is_busy) << lane()); busy_rows; busy_rows &= busy_rows - 1) {
        const u32 n = ptx::count_bits((busy_rows - 1) & ~busy_rows);
        const Context c = task.at_row(first + n);
        attend(ring, c, Share(c, unit, shuffle_word(earlier_splits, n)));
      }
    }
  }

 private:
  struct Share;

  static MPKC_INLINE void attend(RingConsumer& ring, const Context& c, const Share& share) {
    const u32 cached_tokens = share.cached_tokens(c), cached_chunks = ceil_div(cached_tokens, kChunkTokens);
    const u32 chunks = cached_chunks + share.has_own();

    // The wait for the queries hides the first chunk's way into registers, where there are enough of those for both.
    constexpr bool kKeepsChunk = (kMovableRegisters && !Cache::kIsWide) || kSize <= 64;
    constexpr bool kTakesEarly = kKeepsChunk && kWarpsPerChunk == 1;
    Chunk<kSize, kValueSize> chunk = {};
    if (kTakesEarly) take_round(chunk, ring, 0, cached_tokens);
    Words<1> sink = {};
    if constexpr (S::kHasSinks) S::Sinks::fetch(sink, c, share.head + smaller(lane() / 4, kHeads - 1));
    stage_inputs(c, share);
    RunningSoftmax<kSize, kValueSize> softmax;
    if (S::kHasSinks && share.split == 0 && warp() < kWarpsPerChunk) softmax.start_from(sink[0]);
#pragma unroll 1
    for (u32 base = 0; base < chunks; base += kRoundChunks) {
      if (!kKeepsChunk) chunk = {};  // frees its registers between rounds
      if (!kTakesEarly || base > 0) take_round(chunk, ring, base, cached_tokens);
      const u32 mine = base + warp() / kWarpsPerChunk;
      if (mine >= chunks) continue;
      const u32 hidden = S::Window::kExists && mine < cached_chunks ? share.hidden_tokens(c, mine) : 0;
      if (hidden > 0 && hidden >= smaller(chunk.tokens, kChunkTokens)) continue;
      if (!S::kIsShared && mine == cached_chunks)
        chunk.load(own(0), own(Cache::kVectors - 1), first_value(), queries(), own_rows(c));
      softmax.template absorb<S>(chunk, queries(), hidden);
    }

    if constexpr (Cache::kIsWide) sync_task();
    publish(softmax);
    sync_task();
#pragma unroll 1
    for (u32 n = ptx::thread(); n < kHeads * Split::kQuads; n += kThreads) {
      combine(c, share, n / Split::kQuads, n % Split::kQuads);
      if (kHeads * Split::kQuads <= kThreads) break;
    }
    sync_task();
  }

  struct Share {
    const u32 split, splits, head;

    // The units of a group take the splits of all rows in turn.
    MPKC_INLINE Share(const Context& c, u32 unit, u32 earlier_splits)
        : split((unit / kGroups + earlier_splits * (S::kMaxSplits - 1)) % S::kMaxSplits),
          splits(Split::splits(c)),
          head(unit % kGroups * kHeads) {}

    MPKC_INLINE bool idle() const { return split >= splits; }
    MPKC_INLINE bool has_own() const { return S::kHasOwn && split == splits - 1; }
    MPKC_INLINE u32 cache_head() const { return head / kHeadsPerCacheHead; }

    // Each split has one whole piece of every round. The rest of the cache goes to the first splits.
    MPKC_INLINE u32 cached_tokens(const Context& c) const {
      if (splits == 1) return streamed_end(c) - window_start(c);
      const u32 tokens = streamed_end(c) - window_start(c);
      const u32 rounds = tokens / Cache::kPieceTokens / splits;
      const u32 start_of_rest = (rounds * splits + split) * Cache::kPieceTokens;
      return rounds * Cache::kPieceTokens + smaller(Cache::kPieceTokens, larger(tokens, start_of_rest) - start_of_rest);
    }

    // Those of one of its chunks that lie before the window. Only the first piece of split 0 has any.
    MPKC_INLINE u32 hidden_tokens(const Context& c, u32 chunk) const {
      const u32 of_piece = split == 0 ? first_streamed(c) % Cache::kPieceTokens : 0;
      return larger(of_piece, chunk * kChunkTokens) - chunk * kChunkTokens;
    }
  };

  static MPKC_INLINE u32 first_streamed(const Context& c) {
    return S::kIsShared ? S::Window::first_visible(c, c.position()) : S::Window::first_cached(c);
  }

  static MPKC_INLINE u32 streamed_end(const Context& c) { return S::kIsShared ? c.position() + 1 : Cache::tokens(c); }

  // The start of the piece in which the window begins.
  static MPKC_INLINE u32 window_start(const Context& c) {
    return first_streamed(c) / Cache::kPieceTokens * Cache::kPieceTokens;
  }

  // How many rows of its span the row sees, itself among them.
  static MPKC_INLINE u32 own_rows(const Context& c) {
    return S::kLongSpans ? smaller(c.row_in_span() + 1, S::Window::size(c)) + later_rows(c) : 1;
  }

  static MPKC_INLINE u32 later_rows(const Context& c) { return S::kSeesSpan ? c.span_rows() - 1 - c.row_in_span() : 0; }

  static MPKC_INLINE u32 first_value() { return warp() % kWarpsPerChunk * kValueSize; }
  static MPKC_INLINE const u32* queries() { return reinterpret_cast<const u32*>(scratch<Inputs>().queries); }
  static MPKC_INLINE Partials& partials() { return *reinterpret_cast<Partials*>(scratch<Scratch>() + kPartialsOffset); }

  // The staged keys (0) or values (1) as a chunk. The one row of a short span stands for all its positions.
  static MPKC_INLINE auto own(u32 which) {
    using Staged = ChunkVectors<kSize, false>;
    const char* first = reinterpret_cast<const char*>(scratch<Inputs>().own);
    if constexpr (S::kLongSpans) return Staged::at(first + which * 2 * Staged::kGroupBytes, Staged::kGroupBytes);
    return Staged{first + lane() / 8 % 2 * kBlockBytes + which * 16};
  }

  // Passes over the slots that hold the round of chunks from `base`, and keeps this warp's chunk.
  static MPKC_INLINE void take_round(Chunk<kSize, kValueSize>& chunk, RingConsumer& ring, u32 base, u32 tokens) {
    const u32 mine = base + warp() / kWarpsPerChunk, chunks = ceil_div(tokens, kChunkTokens);
#pragma unroll 1
    for (u32 first = base; first < smaller(base + kRoundChunks, chunks); first += kPieceChunks) {
      const Piece<Cache> piece(ring);
      if (const u32 n = mine - first; n < kPieceChunks && mine < chunks) {
        if constexpr (Cache::kIsCallers) {
          const char* keys = piece.data() + n * (Cache::kChunkBytes / 2);
          chunk.load_rows(keys, keys + Cache::kHalfBytes + 2 * first_value(), tokens - mine * kChunkTokens);
        } else {
          chunk.load(piece.keys(n), piece.values(n), first_value(), queries(), tokens - mine * kChunkTokens);
        }
      }
      piece.release(ring);
    }
  }

  // One warp for each vector: the queries, and the key and the value of each row of the span that the row sees.
  static MPKC_INLINE void stage_inputs(const Context& c, const Share& share) {
    mark(c, Moment::kStreamReady);
    u16* queries = scratch<Inputs>().queries;
    if (warp() < kHeads) {
      clear_padding<Cache>(queries, warp());
      sweep<typename S::Queries, 32>(c, share.head + warp(), nullptr, [&](u32 i, const auto& values) {
        store_bf16(queries + blocked(warp(), i), values);
      });
    }
    if constexpr (S::kHasOwn) {
      const u32 vectors = share.has_own() ? Cache::kVectors * own_rows(c) : 0;
#pragma unroll 1
      for (u32 n = (warp() + kWarps - kHeads % kWarps) % kWarps; n < vectors; n += kWarps) {
        const u32 age = S::kLongSpans ? n / Cache::kVectors : 0;
        if (n % Cache::kVectors == 0) {
          append<typename S::Keys, 0>(c, share, age);
        } else if constexpr (!Cache::kIsLatent) {
          append<typename S::Values, 1>(c, share, age);
        }
        if (!S::kLongSpans) break;
      }
    }
    sync_task();
    mark(c, Moment::kInputsReady);
  }

  // Stages the key (0) or the value (1) of the row that is `age` before the last that this one sees.
  template <class F, u32 kWhich>
  static MPKC_INLINE void append(const Context& c, const Share& share, u32 age) {
    u16* own = scratch<Inputs>().own + (S::kLongSpans ? (2 * kWhich + age / 8) * 8 * kSize : 0);
    const bool caches = !Cache::kIsCallers && age == later_rows(c) && share.head % kHeadsPerCacheHead == 0;
    const Context seen = c.at_row(c.row + later_rows(c) - age);
    Sweep<F, 32> sweep;
    sweep.start(seen, share.cache_head());
    stage_vector<Cache>(sweep, seen, share.cache_head(), kWhich, own, S::kLongSpans ? age % 8 : kWhich, caches);
  }

  static MPKC_INLINE void publish(const RunningSoftmax<kSize, kValueSize>& softmax) {
    Partial* partials = Attend::partials()[warp() / kWarpsPerChunk];
    const float weight = softmax.whole_weight();
    if (warp() % kWarpsPerChunk == 0 && lane() % 4 == 0 && lane() / 4 < kHeads) {
      partials[lane() / 4].largest = softmax.largest, partials[lane() / 4].weight = weight;
    }
#pragma unroll
    for (u32 b = 0; b < 2; ++b) {
      if (lane() % 4 * 2 + b >= kHeads) continue;
      float* column = partials[lane() % 4 * 2 + b].weighted + first_value() + lane() / 4;
#pragma unroll
      for (u32 n = 0; n < kValueSize / 8; ++n) column[8 * n] = softmax.weighted[n / 2][n % 2 * 2 + b];
    }
  }

  static MPKC_INLINE void combine(const Context& c, const Share& share, u32 head, u32 quad) {
    const auto& partials = Attend::partials();
    float largest = minus_infinity(), weight = 0, weighted[4] = {};
#pragma unroll
    for (u32 n = 0; n < kRoundChunks; ++n) largest = fmaxf(largest, partials[n][head].largest);
#pragma unroll
    for (u32 n = 0; n < kRoundChunks; ++n) {
      const float factor = ptx::exp2(partials[n][head].largest - largest);
      weight += factor * partials[n][head].weight;
#pragma unroll
      for (u32 e = 0; e < 4; ++e) weighted[e] += factor * partials[n][head].weighted[4 * quad + e];
    }
    Split::leave(c, share.head + head, quad, share.split, share.splits, weighted, largest, weight);
  }
};
