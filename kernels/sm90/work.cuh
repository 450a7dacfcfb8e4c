// A tile with its run of K in whole stages, as the warps of a Hopper kernel pass it to each other.
#pragma once
#include "formats/operands.cuh"
#include "schedule/tile.cuh"

struct Work : Tile {
    int k_begin, k_blocks;  // none of them ends the queue
    int spare_blocks;       // the last of the K blocks, which add nothing and only make up a kernel's minimum
    // Of a 16-bit run: the elements by which it starts late, and those that its last block lacks.
    int k_offset, k_shortfall;

    template <class Format>
    static DEVICE Work of(const Tile& tile, KRun run, int least_blocks) {
        constexpr u32 BLOCK = K_BLOCK_ELEMENTS<Format>;
        const u32 length = run.end - run.begin, blocks = (length + BLOCK - 1) / BLOCK;
        const int spare = larger(least_blocks - int(blocks), 0);
        if (Format::SCALED) return {tile, int(run.begin / BLOCK), int(blocks) + spare, spare};
        return {tile, int(run.begin / BLOCK), int(blocks) + spare, spare, int(run.begin % BLOCK), int(-length % BLOCK)};
    }
};
