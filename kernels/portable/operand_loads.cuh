// Walks along K through a tile's rows of one operand, a stage at a time. `next` takes anything. `next_quickly` takes
// no branch, and is for a stage that K fills, if `open` allowed it.
#pragma once
#include "portable/panel.cuh"
#include "ptx/thread.cuh"

// A stage has ELEMENTS of each row. 16-bit operands that are stored transposed stay so, and ldmatrix turns them.
template <int ROWS, int ELEMENTS, int BITS, bool MAY_BE_TRANSPOSED = false>
struct PlainLoads {
    static constexpr int SIZE = (BITS + 7) / 8, ROW_BYTES = ELEMENTS * BITS / 8, READS_PAST = 0;
    using Rows = Panel<ROWS, ROW_BYTES, SIZE>;
    using Turned = Panel<ELEMENTS, ROWS * 2, 2>;
    static constexpr int BYTES = Rows::BYTES, COPIES = ROWS / Rows::LINE_STEP;
    const char* from = nullptr;
    u32 place = 0;
    int copies = 0, rows = 0;
    Piece piece = CHUNK;

    static DEVICE int row_bytes(int elements) { return elements * BITS / 8; }

    DEVICE bool open(const View& view, bool transposed, const char* first_row, int live_rows, int k) {
        transposed &= MAY_BE_TRANSPOSED;
        const i64 line_stride = transposed ? view.column_stride : view.row_stride;
        const i64 element_stride = transposed ? view.row_stride : view.column_stride;
        from = first_row + (BITS < 8 ? k / 2 : k) * view.column_stride, rows = smaller(live_rows, ROWS);
        const u32 low_bits = element_stride == SIZE ? u64(from) | line_stride : 1;
        piece = low_bits % 16 == 0 ? CHUNK : low_bits % 4 == 0 ? WORD : ELEMENT;
        if constexpr (MAY_BE_TRANSPOSED) {
            static_assert(Rows::LINE_STEP % 8 == 0 && Turned::LINE_STEP % 8 == 0, "or their copies move differently");
            if (transposed) {
                from += Turned::own_offset(line_stride, element_stride), place = Turned::own_place();
                copies = 8 * Turned::own_chunk() < rows ? COPIES : 0;
                return piece == CHUNK && rows % 8 == 0;
            }
        }
        from += Rows::own_offset(line_stride, element_stride), place = Rows::own_place();
        copies = u32(rows - Rows::own_line() + Rows::LINE_STEP - 1) / Rows::LINE_STEP;
        return piece == CHUNK;
    }

    DEVICE void next_quickly(bool wanted, const View& view, bool transposed, u32 panel) {
        i64 down = Rows::LINE_STEP * view.row_stride, along = ROW_BYTES;
        if constexpr (MAY_BE_TRANSPOSED)
            if (transposed) down = Turned::LINE_STEP * view.column_stride, along = ELEMENTS * view.column_stride;
        const char* chunk = from;
#pragma unroll
        for (int i = 0; i < COPIES; ++i, chunk += down) {
            pin(chunk);  // adding takes less than multiplying
            copy_quad_if(wanted && i < copies, Rows::moved(panel + place, i * Rows::LINE_STEP), chunk);
        }
        from += wanted ? along : 0;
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

// GGUF's rows start anywhere. This copies the aligned chunks around a stage's blocks, and notes where they start.
template <int ROWS, int ELEMENTS, class Block>
struct BlockLoads {
    static constexpr int ROW_BYTES = ELEMENTS / 32 * Block::BYTES, CHUNKS = (ROW_BYTES + 30) / 16;
    // An odd number of chunks puts eight rows in different banks.
    static constexpr int PITCH = (CHUNKS | 1) * 16, STARTS = ROWS * PITCH, BYTES = STARTS + ROWS * sizeof(u32);
    static constexpr int PER_ROW = PORTABLE_THREADS / ROWS, READS_PAST = 32;
    const char* from = nullptr;
    int needed = 0;  // of the row's bytes from this thread's first chunk on, if the row is aligned

    static DEVICE int row_bytes(int elements) { return elements / 32 * Block::BYTES; }

    DEVICE bool open(const View& view, bool, const char* first_row, int live_rows, int) {
        from = first_row + own_row() * view.row_stride, needed = own_row() < live_rows ? ROW_BYTES - first() : -16;
        return true;
    }

    DEVICE void next_quickly(bool wanted, const View&, bool, u32 panel) {
        const int start = u64(from) % 16, end = wanted ? needed + start : 0;
#pragma unroll
        for (int at = 0; at < 16 * CHUNKS; at += 16 * PER_ROW)
            copy_quad_if(at < end, panel + own_row() * PITCH + first() + at, from + (first() - start) + at);
        if (wanted) note_start(panel);
    }

    DEVICE void next(const View&, bool, u32 panel, int left) {
        const int start = u64(from) % 16;
        const int live = left > 0 ? start + u32(smaller(left, ELEMENTS)) / 32 * Block::BYTES : 0;
#pragma unroll 1
        for (int at = first(); at < needed + start + first(); at += 16 * PER_ROW)
            copy_part_of_quad(panel + own_row() * PITCH + at, from - start + at, clamped(live - at, 16));
        note_start(panel);
    }

   private:
    static DEVICE int own_row() { return threadIdx.x / PER_ROW; }
    static DEVICE int first() { return threadIdx.x % PER_ROW * 16; }

    // All of a row's threads write the same.
    DEVICE void note_start(u32 panel) {
        store_shared(panel + STARTS + own_row() * sizeof(u32),
                     __uint_as_float(panel + own_row() * PITCH + u64(from) % 16));
        from += ROW_BYTES;
    }
};
