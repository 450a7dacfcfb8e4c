// The product for every card since sm_80, and on Hopper for what TMA cannot address. All warps load, by cp.async into a
// ring of stages, and all multiply, by mma.sync. The ring stays full from one tile to the next.
#pragma once
#include "epilogue/padding.cuh"
#include "portable/stage_loads.cuh"
#include "portable/store.cuh"

// Sums::add multiplies a stage, and on the way calls its last argument once.
template <class Shape, class Sums>
DEVICE void multiply_list(const Params& params, const TileList<Shape>& list, bool is_last) {
    const int warp = warp_index(), stages = params.staging.stages;
    const u32 ring = kept(shared_base()), ring_end = kept(ring + stages * params.portable.stage_bytes);
    const auto after = [&](u32 stage) {
        return stage + params.portable.stage_bytes == ring_end ? ring : stage + params.portable.stage_bytes;
    };
    StageLoads<Shape> loads{list};
    if constexpr (SINCE_HOPPER)
        if (params.staging.prefetch_end && list.count) loads.prefetch_weights(params);
    wait_for_prior_kernel();
    if (!params.staging.late_trigger) let_next_kernel_start();
    // The first tile's steps below 0 only fill the ring.
    u32 to_fill = ring;
    for (int index = 0, step = 1 - stages; index < list.count; ++index, step = 0) {
        const int2 run = list.run_of_k(params, index);
        const int steps = larger((run.y - run.x + Shape::ELEMENTS - 1) / Shape::ELEMENTS, 1);
        const bool has_rows = Shape::first_token(warp) < warp_broadcast(list.own.rows, index);
        Sums sums(params, warp);
#pragma unroll 1
        for (; step < steps; ++step, to_fill = after(to_fill)) {
            finish_groups_of_copies<Shape::MAX_STAGES - 2>(stages - 2);
            if constexpr (Shape::Format::SCALED)
                if (loads.has_slow_scales(params) && step >= 0) loads.scales.widen(params, after(to_fill), stages - 2);
            __syncthreads();
            loads.begin(params, to_fill, is_last);
            const auto end_loads = [&] { loads.end(params, to_fill); };
            step >= 0 && has_rows ? sums.add(params, after(to_fill), end_loads) : end_loads();
        }
        PortableStore<Shape>{afresh(params), list.place(index), to_fill, warp}(sums.values);
    }
}

template <class Shape, template <class> class Sums>
DEVICE void run_portable_kernel(const Params& params) {
    using List = TileList<Shape>;
    for (u32 first = blockIdx.x, is_last = false; !is_last; first += List::MOST * gridDim.x) {
        const List list(afresh(params), first);
        is_last = list.count < List::MOST;
        multiply_list<Shape, Sums<Shape>>(params, list, is_last);
        __syncthreads();
    }
    if (params.groups.zero_padding && threadIdx.x < 32) zero_padding(params);
}
