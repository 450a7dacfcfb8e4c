// The product for every card since sm_80, and on Hopper for what TMA cannot address. All warps load, by cp.async into a
// ring of stages, and all multiply, by mma.sync. The ring stays full from one tile to the next.
#pragma once
#include "epilogue/padding.cuh"
#include "portable/ring.cuh"
#include "portable/store.cuh"

template <class Shape, class Accumulator>
DEVICE void multiply_list(const Params& params, const TileList<Shape>& list, bool is_last) {
    const int warp = warp_index();
    Ring<Shape> ring{params, {list}};
    if constexpr (SINCE_HOPPER)
        if (params.pipeline.prefetch_end && list.count) ring.loads.prefetch_weights(params);
    wait_for_prior_kernel();
    if (!params.pipeline.late_trigger) let_next_kernel_start();
    for (int index = 0; index < list.count; ++index) {
        const KRun run = list.run_of_k(params, index);
        const int steps = larger((run.end - run.begin + Shape::ELEMENTS - 1) / Shape::ELEMENTS, 1);
        const bool has_work = (Shape::first_token(warp) < warp_broadcast(list.own.rows, index)) &
                              (Shape::first_weight(warp) < params.tiling.n - warp_broadcast(list.own.n0, index));
        Accumulator accumulator(params, warp);
        // The first tile's first steps only fill the ring.
#pragma unroll 1
        for (ring.steps_left = steps + (index ? 0 : ring.stages - 1); ring.steps_left > 0;) {
            const bool has_landed = ring.steps_left <= steps;
            ring.step(has_landed, is_last);
            if (has_landed && has_work)
                accumulator.add(params, ring);
            else
                ring.end_loads();
        }
        PortableStore<Shape>{rematerialized(params), list.place(index), ring.to_use, warp}(accumulator.values);
    }
}

template <class Shape, template <class> class Accumulator>
DEVICE void run_portable_kernel(const Params& params) {
    using List = TileList<Shape>;
    for (u32 first = blockIdx.x, is_last = false; !is_last; first += List::MOST * gridDim.x) {
        const List list(rematerialized(params), first);
        is_last = list.count < List::MOST;
        multiply_list<Shape, Accumulator<Shape>>(params, list, is_last);
        __syncthreads();
    }
    if (params.groups.zero_padding && threadIdx.x < 32) zero_padding(params);
}
