// Turns a tile's sums for 128 gate rows and 128 up rows into hidden values. A few tokens at a time go to a mailbox in
// shared memory, where one warp finishes each. With a split of K, which is a power of two, the tokens are dealt round
// the cluster, and their owners add the shares in rank order.
#pragma once
#include "epilogue/epilogue.cuh"
#include "moe/activation.cuh"
#include "sm90/mixed/shape.cuh"

template <class Shape, int SLABS>
struct GatedStore {
    static constexpr int ROUND = Shape::ROWS <= 32 ? Shape::CONSUMER_WARPS : 16, FRAGMENTS = Shape::ROWS / 8;
    // The padding puts a fragment's values in different banks.
    static constexpr int ROW_BYTES = Shape::COLUMNS * sizeof(float), PITCH = ROW_BYTES + 16;
    static constexpr int UNSPLIT_BYTES = ROUND * PITCH;
    static constexpr bool MAY_SPLIT = Shape::ROWS <= 32;
    // The tokens that a warp finishes together.
    static constexpr int AT_ONCE = MAY_SPLIT ? 1 : ROUND / Shape::CONSUMER_WARPS;
    const Params& params;
    const int warp;
    u32& parity;  // of the mailbox's barriers

    static DEVICE void init_barriers(const Params& params) {
        barrier_init(full(), Shape::CONSUMER_WARPS);
        barrier_init(free(), Shape::CONSUMER_WARPS * params.tiling.splits);
        barrier_init_fence();
    }

    DEVICE void operator()(const Tile& tile, const float* sums) {
        const int rows = uniform(tile.rows), lane = rematerialized_lane();
        const int first_slot = warp * AT_ONCE * splits();
        const int column = (tile.n0 >> has_gate(params.activation)) + 4 * lane;
        HiddenStore hidden(params.activation, params.epilogue.d, tile.m0 + first_slot + rank(), column);
#pragma unroll 1
        for (int top = 0; top < rows; top += ROUND, parity ^= 1, hidden.skip(ROUND)) {
            const int live = smaller(rows - top, ROUND);
            barrier_wait(free(), parity ^ 1);
#pragma unroll
            for (int round = 0; round < Shape::ROWS / ROUND; ++round)
                if (round * ROUND == top) post(sums + round * ROUND / 2, live, lane);
            __syncwarp();
            if (lane == 0) {
                const int shares = (live - rank() + splits() - 1) & -splits();
                barrier_arrive_expecting(full(), warp == 0 && splits() > 1 ? shares * ROW_BYTES : 0);
            }
            splits() > 1 ? barrier_wait_for_peers(full(), parity) : barrier_wait(full(), parity);
            if (first_slot + rank() < live) finish(tile, hidden, first_slot, live - first_slot - rank(), lane);
            __syncwarp();
            if (lane < splits()) barrier_arrive_in_cluster(in_peer(free(), lane));
        }
    }

    // The peers' last arrivals must land before this block exits.
    DEVICE void close() const {
        if (splits() > 1) barrier_wait(free(), parity ^ 1);
    }

   private:
    static DEVICE u32 full() { return shared_base() + control::MAILBOX_FULL; }
    static DEVICE u32 free() { return shared_base() + control::MAILBOXES_FREE; }
    DEVICE u32 mailbox() const { return shared_base() + params.pipeline.scratch_offset; }
    DEVICE int splits() const { return MAY_SPLIT ? int(params.tiling.splits) : 1; }
    DEVICE int rank() const { return MAY_SPLIT ? cluster_rank() : 0; }

    DEVICE void post(const float* sums, int live, int lane) const {
        const u32 own = mailbox() + (warp / 4 * SLABS * 64 + warp % 4 * 16 + lane / 4) * sizeof(float);
        const auto for_each_value = [&](auto put) {
#pragma unroll
            for (int i = 0; i < SLABS * ROUND / 2; ++i) {
                const int slab = i / (ROUND / 2), index = i % (ROUND / 2);
                put(index / 4 * 8 + lane % 4 * 2 + index % 2, own + (slab * 64 + index / 2 % 2 * 8) * sizeof(float),
                    sums[slab * 4 * FRAGMENTS + index]);
            }
        };
        if (splits() == 1)
            return for_each_value([&](int token, u32 to, float value) { store_shared(to + token * PITCH, value); });
        for_each_value([&](int token, u32 to, float value) {
            const int owner = token & (splits() - 1);
            if (token < live)
                send_to_peer(in_peer(to + (token - owner + rank()) * PITCH, owner), value, in_peer(full(), owner));
        });
    }

    // Two quads of the tile's columns hold the gate and up values of a lane's four hidden ones.
    DEVICE void finish(const Tile& tile, HiddenStore hidden, int slot, int live, int lane) const {
        const Activation& activation = params.activation;
        const int run = activation.apart ? Shape::COLUMNS / 2 : activation.run.value, distance = larger(run, 4);
        const int first = 4 * lane + (4 * lane & -distance);
        u32 from = mailbox() + slot * PITCH + first * sizeof(float);
        float4 a[AT_ONCE], b[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i, from += PITCH)
            a[i] = load_shared4(from), b[i] = load_shared4(from + distance * sizeof(float));
#pragma unroll 1
        for (int share = 1; share < splits(); ++share, from += PITCH)
            add_quad(a[0], load_shared4(from)), add_quad(b[0], load_shared4(from + distance * sizeof(float)));
        if (!params.epilogue.is_identity) apply(a, tile, first), apply(b, tile, first + distance);
        if (run < 4) {
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) {
                const float4 p = a[i], q = b[i];
                a[i] = run == 1 ? float4{p.x, p.z, q.x, q.z} : float4{p.x, p.y, q.x, q.y};
                b[i] = run == 1 ? float4{p.y, p.w, q.y, q.w} : float4{p.z, p.w, q.z, q.w};
            }
        }
        // Without a gate, the second half of the tile has hidden values of its own.
#pragma unroll 1
        for (bool is_last = has_gate(activation);; is_last = true, hidden.move_right()) {
            hidden(a, b, live);
            if (is_last) break;
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) a[i] = b[i];
        }
    }

    DEVICE void apply(float4 (&quads)[AT_ONCE], const Tile& tile, int column) const {
        const Params& p = rematerialized(params);
        const int row = WeightRows<Shape>(p, tile).of_column(column);
        apply_epilogue(p.epilogue, Quads<AT_ONCE, false>{p.epilogue, quads, {tile.group, 0, row, p.tiling.n - row}});
    }
};
