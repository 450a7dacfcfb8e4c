// Turns a tile's sums for 128 gate rows and 128 up rows into hidden values. A few tokens at a time go to a mailbox in
// shared memory, where one warp finishes each. With a split of K, which is a power of two, the tokens are dealt round
// the cluster, and their owners add the shares in rank order.
#pragma once
#include "fed/shape.cuh"
#include "moe/activation.cuh"

template <class Shape, int SLABS>
struct GatedStore {
    static constexpr int ROUND = Shape::ROWS <= 16 ? 8 : 16, FRAGMENTS = Shape::ROWS / 8;
    // The padding puts a fragment's values in different banks.
    static constexpr int ROW_BYTES = Shape::COLUMNS * sizeof(float), PITCH = ROW_BYTES + 16;
    static constexpr int UNSPLIT_BYTES = ROUND * PITCH;
    static constexpr bool MAY_SPLIT = Shape::ROWS <= 32;
    const Params& params;
    const int warp;
    u32& parity;  // of the mailbox's barriers

    static DEVICE void init_barriers(const Params& params) {
        barrier_init(full(), Shape::MATH_WARPS);
        barrier_init(free(), Shape::MATH_WARPS * params.tiling.splits);
        barrier_init_fence();
    }

    DEVICE void operator()(const Tile& tile, const float* sums) {
        const int rows = uniform(tile.rows), lane = lane_index_afresh();
#pragma unroll 1
        for (int top = 0; top < rows; top += ROUND, parity ^= 1) {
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
#pragma unroll 1
            for (int slot = warp * splits(); slot + rank() < live; slot += Shape::MATH_WARPS * splits())
                finish_token(tile, top + slot + rank(), mailbox() + slot * PITCH, lane);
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
    DEVICE u32 mailbox() const { return shared_base() + params.staging.scratch_offset; }
    DEVICE int splits() const { return MAY_SPLIT ? params.tiling.splits : 1; }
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
    DEVICE void finish_token(const Tile& tile, int row, u32 from, int lane) const {
        const Activation& activation = params.activation;
        const int run = activation.apart ? Shape::COLUMNS / 2 : activation.run.value, distance = larger(run, 4);
        const int first = 4 * lane + (4 * lane & -distance);
        from += first * sizeof(float);
        float4 a = load_shared4(from), b = load_shared4(from + distance * sizeof(float));
#pragma unroll 1
        for (int share = 1; share < splits(); ++share) {
            from += PITCH;
            add_quad(a, load_shared4(from)), add_quad(b, load_shared4(from + distance * sizeof(float)));
        }
        if (params.epilogue.bias.base) add_quad(a, bias(tile, first)), add_quad(b, bias(tile, first + distance));
        const float4 gate = run == 1 ? float4{a.x, a.z, b.x, b.z} : run == 2 ? float4{a.x, a.y, b.x, b.y} : a;
        const float4 up = run == 1 ? float4{a.y, a.w, b.y, b.w} : run == 2 ? float4{a.z, a.w, b.z, b.w} : b;
        store_hidden(activation, params.epilogue.d, tile.m0 + row, tile.n0 / 2 + 4 * lane, gate, up);
    }

    DEVICE float4 bias(const Tile& tile, int column) const {
        const int row = WeightRows<Shape>(params, tile).of_column(column);
        return load_quad(params.epilogue.bias, {tile.group, 0, row, params.tiling.n - row}, false);
    }
};
