// Sorts the tokens' choices by expert, and keeps their order. Every block counts them all, which tells it where its own
// go without a word from the others. Skipped choices go to one more expert, after the real ones.
#pragma once
#include "formats/indices.cuh"
#include "formats/quad.cuh"
#include "params/moe.cuh"
#include "ptx/warp.cuh"
#include "quantize/quantize_rows.cuh"
#include "schedule/running_sum.cuh"

struct Router {
    static constexpr int THREADS = AUXILIARY_THREADS, WARPS = THREADS / 32, IN_FLIGHT = 8;
    const Route& route;
    const int begin = blockIdx.x * route.chunk, end = begin + smaller(route.chunk, route.choices - begin);
    // For each expert: its choices before this block's, and then its next row; and its other choices.
    int *const next_rows = counters(), *const later = next_rows + route.experts + 1;

    DEVICE void run() const {
        for (int i = threadIdx.x; i < 2 * (route.experts + 1); i += THREADS) next_rows[i] = 0;
        __syncthreads();
        wait_for_prior_kernel();
        int own = route.experts;
        if (begin + threadIdx.x < end) own = expert_of(load_id(begin + threadIdx.x));
        if (route.choices > THREADS)
            count_all();
        else if (threadIdx.x < route.choices)
            atomicAdd(later + own, 1);
        __syncthreads();
        find_starts();
        if (route.segments) list_segments(own);
        for (int first = begin; first < end; first += THREADS) {
            if (first > begin && first + threadIdx.x < end) own = expert_of(load_id(first + threadIdx.x));
            place(first, own);
        }
    }

   private:
    static DEVICE int* counters() {
        extern __shared__ int dynamic_counters[];
        return dynamic_counters;
    }

    // Saturating it here would keep the next load waiting.
    DEVICE u64 load_id(u32 choice) const {
        const int token = route.top_k.take_from(choice);
        const char* from = quad_address(route.ids, {0, token, int(choice)});
        return route.ids.dtype == INT64 ? *(const i64*)from : *(const int*)from;
    }

    DEVICE int expert_of(u64 id) const {
        if (route.maps_ids) id = id < route.mapped_ids ? load_index(route.expert_map, 0, id) : -1;
        return id < route.experts ? id : route.experts;
    }

    DEVICE void count(int choice, int expert) const { atomicAdd((choice < begin ? next_rows : later) + expert, 1); }

    // Sixteen bytes at a time, since it waits for memory beside the quantiser. It returns the choices that it has
    // counted.
    template <class Id>
    DEVICE int count_packed() const {
        constexpr int AT_ONCE = 16 / sizeof(Id), STEP = AT_ONCE * THREADS;
        struct alignas(16) Ids {
            Id each[AT_ONCE];
        };
        const int whole = route.choices / AT_ONCE * AT_ONCE;
        for (int first = AT_ONCE * threadIdx.x; first < whole; first += IN_FLIGHT * STEP) {
            Ids ids[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i)
                ids[i] = *(const Ids*)((const Id*)route.ids.base + smaller(first + i * STEP, whole - AT_ONCE));
#pragma unroll
            for (int i = 0, choice = first; i < IN_FLIGHT; ++i, choice += STEP)
                if (choice < whole)
#pragma unroll
                    for (const Id id : ids[i].each) count(choice, expert_of(id));
        }
        return whole;
    }

    DEVICE void count_all() const {
        const int counted = !route.packed_ids          ? 0
                            : route.ids.dtype == INT64 ? count_packed<i64>()
                                                       : count_packed<int>();
        for (int first = counted + threadIdx.x; first < route.choices; first += IN_FLIGHT * THREADS) {
            u64 ids[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) ids[i] = load_id(smaller(first + i * THREADS, route.choices - 1));
#pragma unroll
            for (u64& id : ids) id = expert_of(id);
#pragma unroll
            for (int i = 0, choice = first; i < IN_FLIGHT; ++i, choice += THREADS)
                if (choice < route.choices) count(choice, ids[i]);
        }
    }

    // Each thread takes a run of experts.
    DEVICE void find_starts() const {
        __shared__ int warp_totals[WARPS];
        const int run = route.experts / THREADS + 1, first = threadIdx.x * run,
                  last = smaller(first + run, route.experts + 1);
        int own = 0;
        for (int expert = first; expert < last; ++expert) own += next_rows[expert] + later[expert];
        int start = running_sum(own);
        if (lane_index() == 31) warp_totals[threadIdx.x / 32] = start;
        __syncthreads();
        start += warp_sum(lane_index() < threadIdx.x / 32 ? warp_totals[lane_index()] : 0) - own;
        for (int expert = first; expert < last; ++expert) {
            if (blockIdx.x == 0) store_index(route.offsets, 0, expert, start);
            next_rows[expert] += start;
            start = next_rows[expert] + later[expert];
        }
    }

    // Of up to 32 choices, the first for each expert stands for it.
    DEVICE void list_segments(int expert) const {
        __syncthreads();
        if (threadIdx.x >= 32) return;
        const bool stands = lowest_bit(__match_any_sync(ALL_LANES, expert)) == threadIdx.x && expert < route.experts;
        ((int4*)route.segments)[threadIdx.x] = stands ? int4{expert, next_rows[expert], later[expert]} : int4{};
    }

    // A choice for each thread. The warps take their rows in turn.
    DEVICE void place(int first, int expert) const {
        u32 choice = first + threadIdx.x;
        const bool exists = choice < end;
        const u32 alike = __match_any_sync(ALL_LANES, exists ? expert : -1);
        int row = 0;
        for (int warp = 0; warp < WARPS && first + 32 * warp < end; ++warp) {
            __syncthreads();
            if (warp == threadIdx.x / 32 && exists && lane_index() == lowest_bit(alike))
                row = atomicAdd(next_rows + expert, __popc(alike));
        }
        row = warp_broadcast(row, lowest_bit(alike)) + __popc(alike & ((1u << lane_index()) - 1));
        if (!exists) return;
        const int token = route.top_k.take_from(choice);
        const bool is_live = expert < route.experts;
        store_index(route.sources, 0, row, !is_live ? -1 : route.sources_are_choices ? first + threadIdx.x : token);
        store_index(route.places, token, choice, is_live ? row : -1);
        if (!route.row_weights.base) return;
        store_float(route.row_weights, 0, row, is_live ? load_float(route.weights, token, choice) : 0);
    }
};

DEVICE void route(const Route& route) {
    // This kernel is shorter than the next one's launch. But a caller's next kernel must not overlap any before it.
    if (!route.in_layer) wait_for_prior_kernel();
    let_next_kernel_start();
    if (blockIdx.x < route.blocks) return Router{route}.run();
    wait_for_prior_kernel();
    quantize_share(route.tokens, blockIdx.x - route.blocks, gridDim.x - route.blocks);
}
