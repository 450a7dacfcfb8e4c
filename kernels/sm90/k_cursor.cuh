// Walks a tile's K blocks through the operands' tensor maps. TMA fills with zeros what lies outside a map.
//
// The maps of 16-bit groups along K have a window of one K block for their second axis, and slide it along K with their
// third. So a group's last block starts before the window by as much as it lacks, and reads nothing of the next group.
#pragma once
#include "formats/operands.cuh"
#include "params/product.cuh"
#include "sm90/work.cuh"

template <class Format>
struct KCursor {
    static constexpr int ELEMENTS = BLOCK_ELEMENTS<Format>;
    int column, layer = 0;  // the layer counts on from the tile's
    int left;               // real blocks after this one
    int column_step = ELEMENTS, layer_step = 0, column_end = 1 << 30, shortfall = 0;

    DEVICE KCursor(const Params& params, const Work& tile)
        : column(tile.k_begin * ELEMENTS), left(tile.k_blocks - tile.spare_blocks - 1) {
        // Each E4M3 group has maps of its own. An empty one's hold a block, which it must not read.
        if (Format::SCALED && Format::GROUPS_ALONG_K && params.group_maps) column = left < 0 ? ELEMENTS : 0;
        if (Format::SCALED) return;
        if (params.k_groups.kind != UNGROUPED) {
            layer = column + tile.k_offset, layer_step = ELEMENTS, column = column_step = 0,
            shortfall = tile.k_shortfall;
        } else if (params.tiling.summed_blocks) {
            u32 block = tile.k_begin;
            layer = params.tiling.blocks_in_batch.take_from(block);
            column = block * ELEMENTS, column_end = params.tiling.k;
        }
    }

    // A spare block must be zeros, unless its scales are. It then repeats the last one, which loads faster.
    DEVICE int k() const { return Format::SCALED || left > 0 ? column : left == 0 ? column - shortfall : -ELEMENTS; }

    DEVICE void advance() {
        if (!Format::SCALED || left > 0) column += column_step;
        --left, layer += layer_step;
        if (!Format::SCALED && column >= column_end) column = 0, ++layer;
    }
};
