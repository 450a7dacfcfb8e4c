// Callers' indices have 32 or 64 bits. One that does not fit must stay out of range, and not wrap round into it.
#pragma once
#include "params/view.cuh"

DEVICE int load_index(bool is_long, const char* from) {
    return is_long ? saturated(*(const i64*)from) : *(const int*)from;
}
DEVICE int load_index(const View& view, int row, int column) {
    return load_index(view.dtype == INT64, view.row(0, row) + column * view.column_stride);
}

DEVICE void store_index(const View& view, int row, int column, int value) {
    char* to = view.row(0, row) + column * view.column_stride;
    view.dtype == INT64 ? void(*(i64*)to = value) : void(*(int*)to = value);
}
