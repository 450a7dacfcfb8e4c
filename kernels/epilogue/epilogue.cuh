// What happens to a product's sums before they are converted and stored. src/cpu/product.rs does the same.
#pragma once
#include "formats/quad.cuh"
#include "params/product.cuh"
#include "schedule/tile.cuh"

// Every kernel keeps this order, so that those without a split agree bit for bit. A fragment is some of a thread's
// sums, with `for_each(change)` and `add(view, is_shaped_as_d)`. If IS_LARGE, it gets only one copy of that code.
template <class Fragment>
DEVICE void apply_epilogue(const Epilogue& out, Fragment fragment) {
    // Rounded apart from what follows, which the compiler would fuse in some kernels and not in others.
    if (out.alpha != 1) fragment.for_each([&](float& sum) { sum = __fmul_rn(sum, out.alpha); });
    if (out.alpha == 0) fragment.for_each([](float& sum) { sum = 0; });
#pragma unroll(Fragment::IS_LARGE ? 1 : 2)
    for (int is_c = 0; is_c <= Fragment::TAKES_C; ++is_c) {
        const View& addend = is_c ? out.c : out.bias;
        if (addend.base) fragment.add(addend, is_c);
    }
}

// The same four columns of ROWS rows. Several rows have one place, and so take only what goes by column.
template <int ROWS, bool IS_OUTPUT>
struct Quads {
    static constexpr bool IS_LARGE = false, TAKES_C = IS_OUTPUT;
    const Epilogue& out;
    float4* quads;
    QuadPlace at;

    template <class Change>
    DEVICE void for_each(Change change) {
#pragma unroll
        for (int i = 0; i < ROWS; ++i) change(quads[i].x), change(quads[i].y), change(quads[i].z), change(quads[i].w);
    }

    DEVICE void add(const View& view, bool is_shaped_as_d) {
        if (is_shaped_as_d) at.column = out.gaps.place(at.column);
        const float4 term = load_quad(view, at, IS_OUTPUT && out.vector);
#pragma unroll
        for (int i = 0; i < ROWS; ++i) add_quad(quads[i], term);
    }
};

DEVICE QuadPlace place_in_tile(const Tile& tile, int n, int row, int column) {
    return {tile.batch, tile.m0 + row, tile.n0 + column, row < tile.rows ? n - tile.n0 - column : 0};
}

// The way to memory that takes any output.
DEVICE void finish_quad(const Epilogue& out, QuadPlace at, float4 sum) {
    if (at.count <= 0) return;
    apply_epilogue(out, Quads<1, true>{out, &sum, at});
    at.column = out.gaps.place(at.column);
    store_quad(out.d, at, out.vector, sum);
}
