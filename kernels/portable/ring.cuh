// Takes a block through its ring of stages. Each step waits for the oldest stage, and refills the one before it.
#pragma once
#include "portable/stage_loads.cuh"

template <class Shape>
struct Ring {
    const Params& params;
    StageLoads<Shape> loads;
    const int stages = kept(params.pipeline.stages);
    const u32 first = kept(shared_base()), end = kept(first + stages * params.portable.stage_bytes);
    u32 to_use = first, to_fill = first;
    int steps_left = 0;  // of the tile at hand

    DEVICE void step(bool has_landed, bool is_last_list) {
        advance();
        if constexpr (Shape::Format::SCALED)
            if (loads.has_slow_scales(params) && has_landed) loads.scales.widen(params, to_use, stages - 2);
        block_sync();
        loads.begin(params, to_fill, is_last_list);
    }

    // The math calls this once for each step, somewhere along its way.
    DEVICE void end_loads() { loads.end(params, to_fill); }

    // A step in the middle of a tile, if the next is one. Two warps cannot hide the latency of the other's branches, so
    // the math loops on this.
    DEVICE bool step_quickly() {
        if (steps_left == 0 || !loads.goes_on_quickly(params)) return false;
        advance();
        block_sync();
        return loads.is_quick = true;
    }

   private:
    DEVICE void advance() {
        to_fill = to_use, to_use += params.portable.stage_bytes, --steps_left;
        if (to_use == end) to_use = first;
        finish_groups_of_copies<Shape::MAX_STAGES - 2>(stages - 2);
    }
};
