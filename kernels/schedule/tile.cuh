// What a schedule hands to a kernel: a tile of the output, and a run of K.
#pragma once
#include "base.cuh"

// What a tile has in common with that of the other block in its cluster. They load it once.
enum Share : int { NOTHING, WEIGHTS, TOKENS };

struct Tile {
    int batch;   // of A, D and the bias. A view without batches ignores it.
    int group;   // of B
    int m0, n0;  // the corner in D
    int rows;    // live rows from m0 on; 0 for a block that only keeps its cluster peer company
    Share share;
};

// The elements that a block adds up for a tile. A sum over batches counts on through them, each in whole K blocks, and
// E4M3 groups along K count by their scales. Only a 16-bit group may begin inside a K block.
struct KRun {
    int begin, end;
};

// Which share of the work is this block's.
struct Worker {
    int cluster, clusters, rank;
    int quota = -1;  // the tiles that it still takes; all of them if negative

    DEVICE bool takes_another() { return quota < 0 || (quota > 0 && quota--); }
};
