// Where the block-scaled mma.sync finds its scales, with selectors of 0: in the lowest byte of these lanes' registers.
// A host compiler can read this too, for a test against CUTLASS's tables.
#pragma once
#include "base.cuh"

// What a lane must supply.
DEVICE int scaled_row(int lane) { return lane / 4 + lane % 2 * 8; }
DEVICE int scaled_column(int lane) { return lane / 4; }

// Whom the emulation asks. Other lanes hold the same scales, so it does not matter which of them a card reads.
DEVICE int lane_of_row_scale(int row) { return row % 8 * 4 + row / 8; }
DEVICE int lane_of_column_scale(int column) { return 4 * column; }
