// The parameters of the indexer's kernels.
#pragma once
#include "params.cuh"

// Keys are multiplied a slab at a time, and a schedule cuts between segments.
constexpr int SLAB_KEYS = 64, SEGMENT_KEYS = 256;

// A view's batches are the requests, and its rows their queries. Keys that are not paged are one long page.
//
// A unit is as many queries of one request as a block takes at once. Work is numbered by item and then by part: an item
// is a unit, or with a schedule what lies between two of its cuts, and each part takes an equal share of the keys.
struct Indexer {
    View queries;  // its columns are the heads
    View weights, starts, ends, logits, pages, schedule;
    u32 key_policy;  // an L2 cache hint
    i64 logit_step;  // from one slab of a warpgroup to its next
    int requests, rows, heads, head_bytes;
    int width, keys;  // of the logits; that a request can have
    int compressed, fill;
    int shares_keys;  // each warpgroup has queries of its own, and not slabs of its own
    int unit_rows, items;
    int early_slabs;  // to pull into L2 before the prior kernel has ended
    int box_keys;     // in one TMA load: 16, 32 or 64
    Divisor units_in_request, parts, page_size;
};

// For the portable kernel, which has no tensor maps. Their batches are the pages.
struct IndexerKeys {
    View data, scales;
    u32 pages;
};

struct IndexerCuts {
    View lengths, schedule;
    int requests, rows, parts;
};
