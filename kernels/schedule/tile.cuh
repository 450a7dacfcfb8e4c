// The unit of work that a schedule hands to a kernel.
#pragma once
#include "base.cuh"

// What a tile has in common with that of the other block in its cluster. They load it once.
enum Share : int { NOTHING, WEIGHTS, TOKENS };

struct Tile {
    int batch;    // of A, D and the bias. A view without batches ignores it.
    int group;    // of B. With 16-bit groups along K, B has no batches, and this is the group's first element.
    int m0, n0;   // the corner in D
    int rows;     // live rows from m0 on; 0 for a block that only keeps its cluster peer company
    int k_begin;  // in K blocks
    int k_blocks;
    Share share;
    int spare_blocks;  // the last of the K blocks, which add nothing and only make up a kernel's minimum
    int k_shortfall;   // with 16-bit groups along K: the elements that the group's last block lacks
};

// Which share of the work is this block's.
struct Worker {
    int cluster, clusters, rank;
    int quota = -1;  // the tiles that it still takes; all of them if negative

    DEVICE bool takes_another() { return quota < 0 || (quota > 0 && quota--); }
};
