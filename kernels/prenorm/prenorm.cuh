// D = A * B^T in TF32 for a B of few rows, and the sums of squares of A's rows. It is bound by reading A, so operands
// go straight to registers. The warps of a cluster deal K out among themselves, and add up in a fixed order.
#pragma once
#include "params/prenorm.cuh"
#include "ptx/convert.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/thread.cuh"

struct PrenormWarp {
    static constexpr int ROWS = 64, COLUMNS = 32, CHUNK = 32, WARPS = AUXILIARY_THREADS / 32;
    // A row of a warp's results in shared memory ends with its sum of squares.
    static constexpr int PITCH = COLUMNS + 1, SHARED_BYTES = WARPS * ROWS * PITCH * sizeof(float);

    // Lane 4g + c has elements 8c to 8c + 7 of rows g, g + 8, ... That permutes K, but alike for A and B.
    struct Chunk {
        u32 a[ROWS / 8][4], b[COLUMNS / 8][8];
    };

    const Prenorm& params;
    const int m0, n0, k_end;
    float sums[ROWS / 16][COLUMNS / 8][4] = {}, squares[ROWS / 8] = {};

    // `count` elements exist from `from` on. With VECTOR, it is not from 1 to 7.
    template <bool VECTOR, int WORDS>
    static DEVICE void load_eight(u32 (&words)[WORDS], const char* from, i64 stride, int count) {
#pragma unroll
        for (u32& word : words) word = 0;
#pragma unroll
        for (int i = 0; i < (VECTOR ? WORDS / 4 : 8); ++i) {
            if (VECTOR && count > 0) ((uint4*)words)[i] = load_and_fetch_ahead(from + 16 * i);
            if (!VECTOR && i < count)
                words[i * WORDS / 8] |= WORDS == 8 ? *(const u32*)from : u32(*(const u16*)from) << i % 2 * 16;
            if (!VECTOR) from += stride;
        }
    }

    template <bool VECTOR, int COUNT, int WORDS>
    DEVICE void load_rows(u32 (&words)[COUNT][WORDS], const View& view, int first, int rows, int k0) const {
        const int row = first + lane_index() / 4, k = k0 + lane_index() % 4 * 8;
        const char* from = view.row(0, row) + k * view.column_stride;
#pragma unroll
        for (int i = 0; i < COUNT; ++i, from += 8 * view.row_stride) {
            if (WORDS == 4 && i % 2 == 0 && i > 0 && first + 8 * i >= rows) break;  // A's next 16 rows go unused
            pin(from);  // or the compiler keeps every row's address
            load_eight<VECTOR>(words[i], from, view.column_stride, row + 8 * i < rows ? k_end - k : 0);
        }
    }

    template <bool VECTOR>
    DEVICE void load(Chunk& chunk, int k0) const {
        load_rows<VECTOR>(chunk.a, params.a, m0, params.m, k0);
        load_rows<VECTOR>(chunk.b, params.b, n0, params.n, k0);
    }

    // mma.sync only just keeps up with memory, so tiles of 16 x 8 that lie outside D are skipped.
    DEVICE void multiply(Chunk& chunk) {
#pragma unroll
        for (int i = 0; i < COLUMNS; ++i) chunk.b[i / 8][i % 8] = round_to_tf32(chunk.b[i / 8][i % 8]);
#pragma unroll
        for (int i = 0; i < ROWS / 16; ++i) {
            if (m0 + 16 * i >= params.m) break;
            u32 a[4][4];
#pragma unroll
            for (int at = 0; at < 16; ++at) {
                const int row = 2 * i + at % 2, step = at / 4;
                const u32 bits = a[step][at % 4] = at & 2 ? chunk.a[row][step] & 0xFFFF0000 : chunk.a[row][step] << 16;
                squares[row] = fmaf(__uint_as_float(bits), __uint_as_float(bits), squares[row]);
            }
            const auto add = [&](int first, int count) {
#pragma unroll
                for (int at = 0; at < 4 * count; ++at) {
                    const int j = first + at % count, step = at / count;
                    mma_tf32(sums[i][j], a[step], chunk.b[j][2 * step], chunk.b[j][2 * step + 1]);
                }
            };
            add(0, 3);
            if (n0 + 24 < params.n) add(3, 1);
        }
    }

    template <bool VECTOR>
    DEVICE void run(int k, int step) {
        alignas(16) Chunk first, second;
#pragma unroll 1
        for (; !VECTOR && k < k_end; k += step) load<false>(first, k), multiply(first);
        if (!VECTOR) return;
#pragma unroll 1
        for (load<true>(first, k); k < k_end; k += 2 * step) {
            load<true>(second, k + step), multiply(first);
            load<true>(first, k + 2 * step);
            if (k + step < k_end) multiply(second);
        }
    }

    DEVICE void publish(float* results) const {
#pragma unroll
        for (int i = 0; i < ROWS / 8; ++i) {
            if (m0 + 8 * i >= params.m) break;
            float* row = results + (8 * i + lane_index() / 4) * PITCH;
#pragma unroll
            for (int j = 0; j < COLUMNS / 4; ++j)
                row[j / 2 * 8 + lane_index() % 4 * 2 + j % 2] = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
            const float pair = squares[i] + __shfl_xor_sync(ALL_LANES, squares[i], 1);
            const float all = pair + __shfl_xor_sync(ALL_LANES, pair, 2);
            if (lane_index() % 4 == 0) row[COLUMNS] = all;
        }
    }
};

// The results of a block's warps are laid out by share of K, and then by row. The cluster's warps deal the rows out,
// and a lane takes a column; the sums of squares go as 32 more rows at a time, turned on their side.
DEVICE void add_up_tile(const Prenorm& params, const float* results, int split, int m0, int n0) {
    using Warp = PrenormWarp;
    const int rows = params.row_groups * Warp::ROWS, live = smaller(params.m - m0, rows), lane = lane_index();
    const int first = cluster_rank() * Warp::WARPS + threadIdx.x / 32, step = params.cluster * Warp::WARPS;
    const auto total = [&](int row, int column) {
        float sum = 0;
#pragma unroll 2
        for (int rank = 0; rank < params.cluster; ++rank) {
            const float* own = results + row * Warp::PITCH + column;
            float shares[Warp::WARPS] = {};
#pragma unroll
            for (int i = 0; i < Warp::WARPS; ++i, own += rows * Warp::PITCH)
                if (i * params.row_groups < Warp::WARPS)
                    shares[i] = !SINCE_HOPPER || params.cluster == 1
                                    ? *own
                                    : load_from_peer(in_peer(shared_address(own), rank));
#pragma unroll
            for (float share : shares) sum += share;
        }
        return sum;
    };
    char* to = params.d.row(split, m0 + first) + (n0 + lane) * params.d.column_stride;
    const bool is_one_share = params.cluster == 1 && params.row_groups == Warp::WARPS;
    if (n0 + lane < params.n && is_one_share) {
#pragma unroll 8
        for (int row = first; row < live; row += step, to += step * params.d.row_stride)
            *(float*)to = results[row * Warp::PITCH + lane];
    } else if (n0 + lane < params.n) {
        for (int row = first; row < live; row += step, to += step * params.d.row_stride) *(float*)to = total(row, lane);
    }
    for (int row = 32 * (step - 1 - first) + lane; row < live && n0 == 0; row += 32 * step)
        *(float*)(params.squares.row(split, 0) + (m0 + row) * params.squares.column_stride) = total(row, Warp::COLUMNS);
}

// VECTOR needs contiguous, aligned rows and K a multiple of 8.
template <bool VECTOR>
DEVICE void prenorm(const Prenorm& params) {
    using Warp = PrenormWarp;
    static_assert(Warp::SHARED_BYTES == LAUNCH_SHARED_BYTES);
    extern __shared__ float results[];
    const int warp = warp_index(), shares = Warp::WARPS / params.row_groups;
    // The first read of each line of parameters is slow, so one comes before the wait. The slot is the warp's own.
    if (lane_index() == 0)
        store_shared(shared_address(results + warp * Warp::ROWS * Warp::PITCH),
                     ((const float*)&params)[smaller(16 * warp, sizeof(Prenorm) / 4 - 1)]);
    for (u32 index = cluster_index(); index < params.work; index += cluster_count()) {
        u32 split = index, column = params.splits.take_from(split);
        const int m0 = params.column_tiles.take_from(column) * params.row_groups * Warp::ROWS,
                  n0 = column * Warp::COLUMNS;
        const int k_begin = 64 * (split * params.split_blocks + smaller(split, params.longer_splits));
        const int k_end = smaller(k_begin + 64 * (params.split_blocks + (int(split) < params.longer_splits)), params.k);
        Warp own{params, m0 + warp % params.row_groups * Warp::ROWS, n0, k_end};
        wait_for_prior_kernel();
        let_next_kernel_start();
        own.run<VECTOR>(k_begin + (cluster_rank() * shares + warp / params.row_groups) * Warp::CHUNK,
                        params.cluster * shares * Warp::CHUNK);
        own.publish(results + warp * Warp::ROWS * Warp::PITCH);
        SINCE_HOPPER&& params.cluster > 1 ? cluster_sync() : __syncthreads();
        add_up_tile(params, results, split, m0, n0);
        SINCE_HOPPER&& params.cluster > 1 ? cluster_sync() : __syncthreads();
    }
}
