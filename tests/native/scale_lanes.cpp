// Prints, for each lane, the row and the column whose scales it supplies; and then whom the emulation asks.
#include "sm120/scale_lanes.cuh"

#include <cstdio>

int main() {
    for (int lane = 0; lane < 32; ++lane) std::printf("%d %d ", scaled_row(lane), scaled_column(lane));
    for (int row = 0; row < 16; ++row) std::printf("%d ", lane_of_row_scale(row));
    for (int column = 0; column < 8; ++column) std::printf("%d ", lane_of_column_scale(column));
}
