// The parameters of the small kernels of a mixture-of-experts layer. An absent view has a null base.
#pragma once
#include "quantize/arguments.cuh"

// Each of the first `blocks` blocks places `chunk` choices. Any others quantise the tokens meanwhile.
struct Route {
    View ids, expert_map, weights, offsets, sources, places, row_weights;
    int4* segments;  // null, or room for a list of 32, as in Groups
    int choices, experts, maps_ids, mapped_ids, blocks, chunk;
    int in_layer;  // the next kernel is the layer's own
    Divisor top_k;
    Cast tokens;
};

// A piece of work is a quad of columns for each of a block's threads.
struct Combine {
    View rows, places, weights, output;
    int row_count, top_k, width, vector;
    int experts;        // unless 0, `places` are one token's ids, and each that is below this has the row of its slot
    int written_early;  // only the rows can come from a kernel that may still run
    u32 work;
    Divisor per_token;
    // Only where the hidden rows were scaled to fit FP16. The second product's bias comes after that scale.
    View row_scales, bias, ids, expert_map;
};

struct Gather {
    View sources, data, scales, data_to, scales_to;
    int rows, tokens, columns, scale_columns, vector;
};

// A piece of work is 128 hidden values.
struct Activate {
    Activation activation;
    View sums, hidden, offsets;
    int rows, experts;
    u32 work;
    Divisor per_row;
};
