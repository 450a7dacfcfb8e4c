// Walks along K through a tile's rows of one operand, a stage at a time.
#pragma once
#include "portable/panel.cuh"
#include "ptx/thread.cuh"

// A stage has ELEMENTS of each row. 16-bit operands that are stored transposed stay so, and ldmatrix turns them.
template <int ROWS, int ELEMENTS, int BITS, bool MAY_BE_TRANSPOSED = false>
struct PlainLoads {
    static constexpr int SIZE = (BITS + 7) / 8, ROW_BYTES = ELEMENTS * BITS / 8;
    using Rows = Panel<ROWS, ROW_BYTES, SIZE>;
    using Turned = Panel<ELEMENTS, ROWS * 2, 2>;
    static constexpr int BYTES = Rows::BYTES;
    const char* from = nullptr;
    int rows = 0;
    Piece piece = CHUNK;

    static DEVICE i64 row_bytes(int elements) { return i64(elements) * BITS / 8; }

    DEVICE void open(const View& view, bool transposed, const char* first_row, int live_rows, int k) {
        transposed &= MAY_BE_TRANSPOSED;
        const i64 line_stride = transposed ? view.column_stride : view.row_stride;
        const i64 element_stride = transposed ? view.row_stride : view.column_stride;
        from = first_row + (BITS < 8 ? k / 2 : k) * view.column_stride, rows = smaller(live_rows, ROWS);
        const u32 low_bits = element_stride == SIZE ? u64(from) | line_stride : 1;
        piece = low_bits % 16 == 0 ? CHUNK : low_bits % 4 == 0 ? WORD : ELEMENT;
        if constexpr (MAY_BE_TRANSPOSED)
            if (transposed) return void(from += Turned::own_offset(line_stride, element_stride));
        from += Rows::own_offset(line_stride, element_stride);
    }

    // `left` elements remain of K.
    DEVICE void next(const View& view, bool transposed, u32 panel, int left) {
        const Source source = {from, view.row_stride, view.column_stride, rows, smaller(left, ELEMENTS) * BITS / 8,
                               piece};
        from += ROW_BYTES / SIZE * view.column_stride;
        if constexpr (MAY_BE_TRANSPOSED)
            if (transposed)
                return Turned::template fill<true>(
                    panel, {source.from, view.column_stride, view.row_stride, left, 2 * rows, piece});
        Rows::template fill<false>(panel, source);
    }
};

// GGUF's rows start anywhere. This copies the aligned chunks around a stage's blocks, and notes how far in they start.
template <int ROWS, int ELEMENTS, class Block>
struct BlockLoads {
    static constexpr int ROW_BYTES = ELEMENTS / 32 * Block::BYTES, CHUNKS = (ROW_BYTES + 30) / 16;
    // An odd number of chunks puts eight rows in different banks.
    static constexpr int PITCH = (CHUNKS | 1) * 16, STARTS = ROWS * PITCH, BYTES = STARTS + ROWS * sizeof(u32);
    static constexpr int PER_ROW = PORTABLE_THREADS / ROWS;
    const char* from = nullptr;
    bool exists = false;

    static DEVICE i64 row_bytes(int elements) { return i64(elements / 32) * Block::BYTES; }

    DEVICE void open(const View& view, bool, const char* first_row, int live_rows, int) {
        from = first_row + own_row() * view.row_stride, exists = own_row() < live_rows;
    }

    DEVICE void next(const View&, bool, u32 panel, int left) {
        const int start = u64(from) % 16, first = threadIdx.x % PER_ROW * 16;
        const int live = left > 0 ? start + u32(smaller(left, ELEMENTS)) / 32 * Block::BYTES : 0;
        const u32 row = panel + own_row() * PITCH;
        if (first == 0) store_shared(panel + STARTS + own_row() * sizeof(u32), __uint_as_float(row + start));
        const int end = exists ? start + ROW_BYTES - first : 0;
        const char* chunk = from - start + first;
        // The last chunk then ends inside the row.
        if (left > ELEMENTS) {
#pragma unroll
            for (int at = 0; at < 16 * CHUNKS; at += 16 * PER_ROW) copy_quad_if(at < end, row + first + at, chunk + at);
        } else {
#pragma unroll 1
            for (int at = 0; at < end; at += 16 * PER_ROW)
                copy_part_of_quad(row + first + at, chunk + at, clamped(live - first - at, 16));
        }
        from += ROW_BYTES;
    }

   private:
    static DEVICE int own_row() { return threadIdx.x / PER_ROW; }
};
