// The indexer's logits: a key's scale times the sum over heads of weight * max(0, query . key).
//
// Keys take wgmma's 64-row side, and COLUMNS / HEADS queries the other. The warpgroups take turns at the tensor
// cores, which hides each one's rectifying and adding.
#pragma once
#include "indexer/load_keys.cuh"
#include "indexer/load_queries.cuh"
#include "ptx/convert.cuh"
#include "ptx/wgmma.cuh"

template <class Shape>
struct Logits {
    static constexpr int COLUMNS = Shape::COLUMNS, HEADS = Shape::HEADS, WARPGROUPS = Shape::WARPGROUPS;
    // A thread's columns, and how they make up queries.
    static constexpr int OWN = COLUMNS / 4, QUERIES = OWN > HEADS ? OWN / HEADS : 1,
                         LANES = OWN < HEADS ? HEADS / OWN : 1;

    // Of this thread's first key in the slab, for one query.
    struct Target {
        char* address;
        int place, count;  // in the window, and its length
    };

    const Indexer& p;
    const int warp, lane = lane_index();
    const int step = p.shares_keys ? 1 : WARPGROUPS;
    // Lanes that share a query keep one of their two keys each.
    const int own_key = warp % 4 * 16 + lane / 4 + (LANES > 1 ? lane % 2 * 8 : 0);
    int slab = p.shares_keys ? 0 : warp / 4;  // the next of this warpgroup, in the task
    typename Shape::KeyRing ring{slab};
    float weights[OWN];
    Target targets[QUERIES];

    // The usual case, with FP32 logits, gets a loop without the other types' stores.
    template <int HEAD_BYTES, bool ONLY_FP32 = false>
    DEVICE void run() {
        for (typename Shape::QuerySlot slot{warp / 4};; slot.advance(WARPGROUPS)) {
            slot.wait_until_full();
            const int4 task = load_shared_words(slot.notes());
            const int slabs = uniform(task.y), has_queries = uniform(task.z);
            if (!slabs) return;
            open_task(slot.notes(), (task.x + slab) * SLAB_KEYS + own_key);
#pragma unroll 1
            for (; slab < (has_queries ? slabs : 0); slab += step, ring.advance(step))
                ring.wait_until_full(), multiply<HEAD_BYTES, ONLY_FP32>(descriptor_start(slot.queries()));
#pragma unroll 1
            for (; slab < slabs; slab += step, ring.advance(step))
                ring.wait_until_full(), arrive_for_warp(ring.empty());
            slab -= slabs;
            arrive_for_warp(slot.empty());
        }
    }

    DEVICE void open_task(u32 notes, int key) {
#pragma unroll
        for (int i = 0; i < OWN; i += 4) {
            const float4 four = load_shared4(notes + Shape::NOTE_WEIGHTS + 4 * (lane % 4 * OWN + i));
            weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z, weights[i + 3] = four.w;
        }
#pragma unroll
        for (int q = 0; q < QUERIES; ++q) {
            const int4 window = load_shared_words(notes + Shape::NOTE_WINDOWS + 16 * (lane % 4 / LANES * QUERIES + q));
            char* key_zero = (char*)(u32(window.z) | u64(window.w) << 32);
            targets[q] = {key_zero + key * p.logits.column_stride, key - window.x,
                          LANES == 4 && lane & 2 ? 0 : window.y - window.x};
        }
    }

    DEVICE u32 scale_of(int key) const { return ring.scales() + 4 * (p.box_keys > 16 ? key : key + key / 16 * 16); }

    DEVICE void release_keys() const {
        fence_for_tma();  // it refills what ordinary loads have read
        arrive_for_warp(ring.empty());
    }

    // Lane c of a quad widens block c of its two keys. The second half is widened while the first is multiplied.
    template <int BITS>
    DEVICE void multiply_mx(float* dots, u32 queries) const {
        MxBlock<BITS> blocks[2];
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
            const int key = warp % 4 * 16 + lane / 4 + 8 * lower;
            blocks[lower].scale = mx_scale(load_shared_word(scale_of(key)), lane % 4);
#pragma unroll
            for (int i = 0; i < BITS / 4; ++i)
                blocks[lower].quads[i] = load_shared_words(ring.keys() + 4 * BITS * (4 * key + lane % 4) + 16 * i);
        }
        release_keys();
        u32 halves[2][16];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
            for (int i = 0; i < 16; ++i) halves[half][i] = blocks[i % 2].pair(8 * half + i / 2);
            pin<16>(halves[half]);
            start_bf16_product<COLUMNS>(dots, halves[half], queries + half * COLUMNS * ROW_UNITS, half);
        }
        finish_product<COLUMNS>(dots);
        pin<16>(halves[0]), pin<16>(halves[1]);
    }

    template <int HEAD_BYTES, bool ONLY_FP32>
    DEVICE void multiply(u32 queries) {
        float dots[COLUMNS / 2], scales[2] = {1, 1};
        if constexpr (Shape::MX) {
            multiply_mx<HEAD_BYTES / 16>(dots, queries);
        } else {
            const u32 own_scale = scale_of(own_key);
            start_e4m3_product<COLUMNS, HEAD_BYTES, HEAD_BYTES>(dots, descriptor_start(ring.keys()), queries);
            scales[0] = load_shared(own_scale), scales[1] = LANES > 1 ? 0 : load_shared(own_scale + 8 * sizeof(float));
            finish_product<COLUMNS>(dots);
            release_keys();
        }

        // In runs of 16 heads and then by pairs, whatever COLUMNS is, so that the bits do not depend on the batch.
        float runs[2][OWN / 16];
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; ++i) {
            const int column = i / 4 * 2 + i % 2;
            float& run = runs[i / 2 % 2][column / 16];
            const float rectified = doubles_its_dots(column) ? dots[i] + fabsf(dots[i]) : larger_or_nan(dots[i], 0);
            run = fmaf(rectified, weights[column], column % 16 ? run : 0.0f);
        }
#pragma unroll
        for (int q = 0; q < QUERIES; ++q) {
            const auto total = [&](int key) {
                return OWN / 16 > QUERIES ? runs[key][0] + runs[key][OWN / 16 - 1] : runs[key][q];
            };
            if constexpr (LANES == 1) {
                store<ONLY_FP32>(targets[q], 0, total(0) * scales[0]),
                    store<ONLY_FP32>(targets[q], 8, total(1) * scales[1]);
            } else {
                const float upper = total(0), lower = total(1);
                float sum = (lane % 2 ? lower : upper) + __shfl_xor_sync(ALL_LANES, lane % 2 ? upper : lower, 1);
                if (LANES == 4) sum += __shfl_xor_sync(ALL_LANES, sum, 2);
                store<ONLY_FP32>(targets[q], 0, sum * scales[0]);
            }
            targets[q].place += step * SLAB_KEYS, targets[q].address += p.logit_step;
        }
    }

    template <bool ONLY_FP32>
    DEVICE void store(const Target& target, int key, float logit) const {
        const bool wanted = u32(target.place + key) < u32(target.count);
        char* to = target.address + key * p.logits.column_stride;
        store_word_if(wanted && (ONLY_FP32 || p.logits.dtype == FP32), to, __float_as_uint(logit));
        if (!ONLY_FP32) store_half_if(wanted && p.logits.dtype != FP32, to, pack_16bit(p.logits.dtype, logit, logit));
    }
};

template <int COLUMNS, int HEADS, bool MX = false>
DEVICE void indexer_logits(const Indexer& params, const IndexerMaps& maps) {
    using Shape = IndexerShape<COLUMNS, HEADS, MX>;
    static_assert(Shape::BYTES == LAUNCH_SHARED_BYTES && 32 * Shape::CONSUMER_WARPS + 128 == LAUNCH_THREADS);
    constexpr int CONSUMER_WARPS = Shape::CONSUMER_WARPS;
    const int warp = warp_index();
    const typename Shape::KeyRing stage{warp};
    const typename Shape::QuerySlot slot{warp};
    if (elect_one()) {
        if (warp < Shape::STAGES)
            barrier_init(stage.full(), 1), barrier_init(stage.empty(), params.shares_keys ? CONSUMER_WARPS : 4);
        if (warp < Shape::SLOTS) barrier_init(slot.full(), 1), barrier_init(slot.empty(), 4);
        if (warp == CONSUMER_WARPS && params.keys) prefetch_map(maps.keys), prefetch_map(maps.scales);
        barrier_init_fence();
    }
    block_sync();
    if (warp == CONSUMER_WARPS - 1 && params.early_slabs) rehearse_first_task<Shape>(params, maps);
    wait_for_prior_kernel();
    let_next_kernel_start();
    if (warp < CONSUMER_WARPS) {
        Logits<Shape> logits{params, warp};
        const int size = params.head_bytes;
        constexpr int USUAL = MX ? 64 : 128;
        if (size == USUAL && params.logits.dtype == FP32) return logits.template run<USUAL, true>();
        if constexpr (!MX)
            if (size == 32) return logits.template run<32>();
        size == 128 ? logits.template run<128>() : logits.template run<64>();
    } else if (warp == CONSUMER_WARPS) {
        load_keys<Shape>(params, maps);
    } else if (warp <= CONSUMER_WARPS + Shape::WARPGROUPS) {
        load_queries<Shape>(params, warp - CONSUMER_WARPS - 1);
    }
}
