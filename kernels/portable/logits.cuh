// The indexer's logits by mma.sync. A block keeps a unit's queries in shared memory, and each warp takes 32 keys at a
// time straight into registers. Lane c of a quad has bytes 8c to 8c + 7 of each 32, which permutes both alike.
#pragma once
#include "formats/quad.cuh"
#include "indexer/fill.cuh"
#include "portable/fragments.cuh"

struct PortableLogits {
    using Codes = FourCodes<HAS_FP8>;
    // The heads of a unit's queries, each query's filled up to a multiple of 8.
    static constexpr int HEADS = 256, MOST_STEPS = 4, WARPS = AUXILIARY_THREADS / 32;
    struct Shared {
        uint2 heads[HEADS][4 * MOST_STEPS + 4];  // the padding puts neighbouring rows in different banks
        alignas(8) float weights[HEADS];
    };
    // A lane has keys g, g + 8, g + 16 and g + 24.
    struct Keys {
        Codes codes[2][MOST_STEPS][4];
        float scale;  // of the one that it stores
    };

    const Indexer& p;
    const PortableIndexer& cache;
    Shared& shared;
    const int g = lane_index() / 4, c = lane_index() % 4, steps = p.head_bytes / 32,
              padded_heads = round_up(p.heads, 8);

    DEVICE void run(const Task& task) const {
        const int warp = warp_index(), rows = smaller(p.rows - task.first_row, p.unit_rows);
        const Window own = task.window;
        if (task.slabs) stage_queries(task, rows);
        const int end = (task.first_slab + task.slabs) * SLAB_KEYS;
#pragma unroll 1
        for (int first = task.first_slab * SLAB_KEYS + 32 * warp; first < end; first += 32 * WARPS) {
            u32 queries = warp_ballot(larger(own.begin, first) < smaller(own.end, first + 32));
            if (!queries) continue;
            const Keys keys = load_keys(task.request, first);
#pragma unroll 1
            for (; queries; queries &= queries - 1) {
                const int i = lowest_bit(queries), key = first + 8 * c + g;
                const float logit = sum_over_heads(keys, i * padded_heads) * keys.scale;
                const Window window = {warp_broadcast(own.begin, i), warp_broadcast(own.end, i),
                                       warp_broadcast(own.origin, i)};
                if (key >= window.begin && key < window.end)
                    store_quad(p.logits, {task.request, task.first_row + i, key - window.origin, 1}, false, {logit});
            }
        }
#pragma unroll 1
        for (int i = warp; i < rows; i += WARPS) fill_outside_window(p, task, task.first_row + i, own, i);
    }

   private:
    DEVICE void stage_queries(const Task& task, int rows) const {
        static_assert(HEADS == AUXILIARY_THREADS);
        const int query = threadIdx.x / padded_heads, head = threadIdx.x - query * padded_heads;
        const QuadPlace at = {task.request, task.first_row + query, head, 1};
        const bool live = query < rows && head < p.heads;
        __syncthreads();
#pragma unroll 2
        for (int i = 0; i < 2 * steps; ++i)
            ((uint4*)shared.heads[threadIdx.x])[i] = live ? ((const uint4*)quad_address(p.queries, at))[i] : uint4{};
        // Halved, since x + |x| rectifies.
        shared.weights[threadIdx.x] = live ? 0.5f * load_quad(p.weights, at, false).x : 0;
        __syncthreads();
    }

    // Those that do not exist read as zeros.
    DEVICE Keys load_keys(int request, int first) const {
        Keys keys = {};
        uint2 words[4][MOST_STEPS] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            u32 slot = first + 8 * i + g, page = slot < p.keys ? 0 : ~0u;
            if (p.pages.base && !page) page = integer_at(p.pages, request, 0, p.page_size.take_from(slot));
            if (page >= cache.pages) continue;
#pragma unroll
            for (int step = 0; step < MOST_STEPS; ++step)
                if (step < steps) words[i][step] = ((const uint2*)cache.keys.row(page, slot))[4 * step + c];
            if (i == c) keys.scale = ((const float*)cache.scales.row(page, 0))[slot];
        }
#pragma unroll
        for (int at = 0; at < 4 * MOST_STEPS; ++at) {
            const int i = at % 4, step = at / 4;
            keys.codes[i / 2][step][i % 2] = Codes::of_e4m3(words[i][step].x);
            keys.codes[i / 2][step][i % 2 + 2] = Codes::of_e4m3(words[i][step].y);
        }
        return keys;
    }

    // Lane c of a quad gets that of its key number c.
    DEVICE float sum_over_heads(const Keys& keys, int first_head) const {
        float sums[4] = {};
#pragma unroll 1
        for (int head = first_head; head < first_head + padded_heads; head += 8) {
            float dots[2][4] = {};
#pragma unroll
            for (int step = 0; step < MOST_STEPS; ++step) {
                if (step >= steps) break;
                const uint2 words = shared.heads[head + g][4 * step + c];
                const Codes query[2] = {Codes::of_e4m3(words.x), Codes::of_e4m3(words.y)};
                multiply_codes(dots[0], keys.codes[0][step], query),
                    multiply_codes(dots[1], keys.codes[1][step], query);
            }
            const float2 weights = *(const float2*)(shared.weights + head + 2 * c);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float dot = dots[i / 4][i % 4];
                sums[i / 2] = fmaf(dot + fabsf(dot), i % 2 ? weights.y : weights.x, sums[i / 2]);
            }
        }
        const auto trade = [&](float lower, float upper, int distance) {
            return (c & distance ? upper : lower) + __shfl_xor_sync(ALL_LANES, c & distance ? lower : upper, distance);
        };
        const float low = trade(sums[0], sums[1], 1), high = trade(sums[2], sums[3], 1);
        return trade(low, high, 2);
    }
};

DEVICE void portable_logits(const PortableIndexer& all) {
    static_assert(PortableLogits::HEADS == LAUNCH_HEADS);
    __shared__ __align__(16) PortableLogits::Shared shared;
    wait_for_prior_kernel();
    let_next_kernel_start();
    for_each_task(all.indexer, blockIdx.x, gridDim.x, [&](const Task& task) {
        PortableLogits{all.indexer, all, shared}.run(task);
        return true;
    });
}
