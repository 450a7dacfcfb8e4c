// The unit of work that a schedule hands to a kernel.
#pragma once
#include "base.cuh"

// What a tile has in common with that of the other block in its cluster. They load it once.
enum Share : int { NOTHING, WEIGHTS, TOKENS };

struct Tile {
    int batch;    // of A and D
    int group;    // of B
    int m0, n0;   // the corner in D
    int rows;     // live rows from m0 on; 0 for a block that only keeps its cluster peer company
    int k_begin;  // in K blocks
    int k_blocks;
    Share share;
};

// Which share of the work is this block's.
struct Worker {
    int cluster, clusters, rank;
};
