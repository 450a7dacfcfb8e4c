// The indexer's logits by mma.sync. A block keeps a unit's queries in shared memory, and each warp takes 32 keys at a
// time straight into registers. `Keys` is one of the forms in key_forms.cuh.
#pragma once
#include "indexer/fill.cuh"
#include "indexer/key_list.cuh"
#include "portable/key_forms.cuh"

template <class Keys>
struct PortableLogits {
    static constexpr int WARPS = AUXILIARY_THREADS / 32;
    // The heads of a unit's queries, each query's filled up to a multiple of 8.
    struct Shared {
        typename Keys::Query heads[Keys::HEADS];
        alignas(8) float weights[Keys::HEADS];
    };
    // Of the key that a lane stores.
    struct Own {
        float factor = 0;
        bool is_seen = false;
    };

    const Indexer& p;
    const PortableIndexer& cache;
    Shared& shared;
    const int g = lane_index() / 4, c = lane_index() % 4, padded_heads = round_up(p.heads, 8);

    DEVICE void run(const Task& task) const {
        const int warp = warp_index(), rows = smaller(p.rows - task.first_row, p.unit_rows);
        const Window own = task.window;
        if (task.slabs) stage_queries(task, rows);
        const int end = (task.first_slab + task.slabs) * SLAB_KEYS;
#pragma unroll 1
        for (int first = task.first_slab * SLAB_KEYS + 32 * warp; first < end; first += 32 * WARPS) {
            u32 queries = warp_ballot(larger(own.begin, first) < smaller(own.end, first + 32));
            if (!queries) continue;
            Keys keys;
            const Own stored = load_keys(keys, task, first);
#pragma unroll 1
            for (; queries; queries &= queries - 1) {
                const int i = lowest_bit(queries), key = first + 8 * c + g;
                const float logit = sum_over_heads(keys, i * padded_heads) * stored.factor;
                const Window window = {warp_broadcast(own.begin, i), warp_broadcast(own.end, i),
                                       warp_broadcast(own.origin, i)};
                if (key >= window.begin && key < window.end)
                    store_quad(p.logits, {task.request, task.first_row + i, key - window.origin, 1}, false,
                               {stored.is_seen ? logit : __uint_as_float(0xFF800000)});
            }
        }
#pragma unroll 1
        for (int i = warp; i < rows; i += WARPS) fill_outside_window(p, task, task.first_row + i, own, i);
    }

   private:
    DEVICE void stage_queries(const Task& task, int rows) const {
        __syncthreads();
#pragma unroll 2
        for (int place = threadIdx.x / 4; place < rows * padded_heads; place += AUXILIARY_THREADS / 4) {
            const int query = place / padded_heads, head = place - query * padded_heads;
            const QuadPlace at = {task.request, task.first_row + query, head, 1};
            typename Keys::Loaded loaded;
            if (head < p.heads) loaded.load(quad_address(p.queries, at), p.head_bytes, c);
            if (head < p.heads && p.query_scales.base) loaded.scales = *(const u32*)quad_address(p.query_scales, at);
            Keys::stage(shared.heads[place], loaded, c);
            // Halved, since x + |x| rectifies.
            if (c == 0) shared.weights[place] = head < p.heads ? 0.5f * load_quad(p.weights, at, false).x : 0;
        }
        __syncthreads();
    }

    // Those that do not exist read as zeros.
    DEVICE Own load_keys(Keys& keys, const Task& task, int first) const {
        u32 slots[4], pages[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) slots[i] = first + 8 * i + g;
        if (cache.blocks.base) {
            const KeyList list{rematerialized(cache), task.request, task.first_row};
            const int columns = warp_broadcast(task.window.end, 0);
#pragma unroll
            for (u32& slot : slots) slot = slot < columns ? list.key(slot) : -1;
        }
        Own own;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            pages[i] = slots[i] < p.keys ? 0 : ~0u;
            if (i == c) own.is_seen = !pages[i];
            if (p.pages.base && !pages[i])
                pages[i] = integer_at(p.pages, task.request, 0, p.page_size.take_from(slots[i]));
        }
        typename Keys::Loaded loaded[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (pages[i] >= cache.pages) continue;
            loaded[i].load(cache.keys.row(pages[i], slots[i]), p.head_bytes, c);
            loaded[i].scales = ((const u32*)cache.scales.row(pages[i], 0))[slots[i]];
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            keys.take(i, loaded[i], c);
            if (i == c) own.factor = Keys::factor(loaded[i]);
        }
        return own;
    }

    // Lane c of a quad gets that of its key number c.
    DEVICE float sum_over_heads(const Keys& keys, int first_head) const {
        float sums[4] = {};
#pragma unroll 1
        for (int head = first_head; head < first_head + padded_heads; head += 8) {
            float dots[2][4] = {};
            keys.multiply(dots, shared.heads[head + g], p.head_bytes, c);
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

DEVICE bool any_fold_is_inexact(const char* flags) {
    int any = 0;
#pragma unroll
    for (int i = 0; i < 2 * FOLD_FLAGS; i += AUXILIARY_THREADS) any |= ((const int*)flags)[i + threadIdx.x];
    return __syncthreads_or(any);
}

template <class Keys>
DEVICE void portable_logits(const PortableIndexer& all) {
    __shared__ __align__(16) typename PortableLogits<Keys>::Shared shared;
    wait_for_prior_kernel();
    let_next_kernel_start();
    if (all.only_if && !any_fold_is_inexact(all.only_if)) return;
    const auto run = [&](const Task& task) { return PortableLogits<Keys>{all.indexer, all, shared}.run(task), true; };
    for_each_task(all.indexer, blockIdx.x, gridDim.x, run, [&](const Indexer& p, int request, int row) {
        return all.blocks.base ? Window{0, KeyList{all, request, row}.columns(), 0} : window_of(p, request, row);
    });
}
