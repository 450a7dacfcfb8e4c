// Writes the schedule of paged logits: the request and the segment at which each of `parts` equal shares starts.
// The shares that are a segment longer come last. One block does it. src/cpu/indexer.rs gives the same numbers.
#pragma once
#include "formats/indices.cuh"
#include "params/indexer.cuh"
#include "ptx/thread.cuh"

DEVICE u32 segments_of(const IndexerCuts& p, int request) {
    int longest = 0;
    for (int row = 0; row < p.rows; ++row)
        longest = larger(longest, load_index(p.lengths.dtype == INT64, p.lengths.row(request, row)));
    return (u32(longest) + SEGMENT_KEYS - 1) / SEGMENT_KEYS;
}

DEVICE void cut_requests(const IndexerCuts& p) {
    // Thread t has a run of requests, and before[t] the segments ahead of them.
    __shared__ u64 before[AUXILIARY_THREADS + 1], of_warps[AUXILIARY_THREADS / 32];
    const int each = (p.requests + AUXILIARY_THREADS - 1) / AUXILIARY_THREADS, first = threadIdx.x * each;
    wait_for_prior_kernel();
    u64 sum = 0;
    for (int request = first; request < smaller(first + each, p.requests); ++request) sum += segments_of(p, request);
    for (int distance = 1; distance < 32; distance *= 2) {
        const u64 earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (lane_index() >= distance) sum += earlier;
    }
    if (lane_index() == 31) of_warps[threadIdx.x / 32] = sum;
    __syncthreads();
    for (int warp = 0; warp < threadIdx.x / 32; ++warp) sum += of_warps[warp];
    before[threadIdx.x + 1] = sum;
    if (threadIdx.x == 0) before[0] = 0;
    __syncthreads();

    const u64 total = before[AUXILIARY_THREADS], share = total / p.parts, shorter = (share + 1) * p.parts - total;
    for (int part = threadIdx.x; part <= p.parts; part += AUXILIARY_THREADS) {
        u64 segment = part * (share + 1) - smaller(part, shorter);
        int request = p.requests;
        if (segment < total) {
            int owner = 0;
            for (int step = AUXILIARY_THREADS / 2; step > 0; step /= 2)
                owner += before[owner + step] <= segment ? step : 0;
            segment -= before[owner], request = owner * each;
            for (u32 own; segment >= (own = segments_of(p, request)); ++request) segment -= own;
        } else {
            segment = 0;
        }
        char* row = p.schedule.row(0, part);
        *(int*)row = request, *(int*)(row + p.schedule.column_stride) = segment;
    }
}
