// An operand's part of a stage: lines of 16-byte chunks. All of a block's threads fill it together.
#pragma once
#include "params/product.cuh"
#include "ptx/memory.cuh"

constexpr int PORTABLE_THREADS = 256;

// The widest pieces in which an operand can be copied.
enum Piece : int { CHUNK, WORD, ELEMENT };

// Where a thread's first chunk lies in memory, and how much exists from the panel's corner on.
struct Source {
    const char* from;
    i64 line_stride, element_stride;
    int lines, bytes;
    Piece piece;
};

template <int LINES, int LINE_BYTES, int ELEMENT_BYTES>
struct Panel {
    static constexpr int BYTES = LINES * LINE_BYTES, PITCH = LINE_BYTES, CHUNKS = LINE_BYTES / 16;
    static constexpr int LINE_STEP = PORTABLE_THREADS / CHUNKS, PER_CHUNK = 16 / ELEMENT_BYTES;
    static_assert(LINES % LINE_STEP == 0);

    // A line's chunks change places. With the line's bits reversed, neither ldmatrix nor loads of 8 or 16 bytes from
    // neighbouring lines meet in a bank.
    static DEVICE int twist(int line) {
        return CHUNKS < 8 ? line * CHUNKS / 8 % CHUNKS : (line & 1) << 2 | (line & 2) | (line >> 2 & 1);
    }
    static DEVICE u32 offset(int line, int chunk) { return line * LINE_BYTES + (chunk ^ twist(line)) * 16; }

    static DEVICE int own_line() { return threadIdx.x / CHUNKS; }
    static DEVICE int own_chunk() { return threadIdx.x % CHUNKS; }
    static DEVICE i64 own_offset(i64 line_stride, i64 element_stride) {
        return own_line() * line_stride + own_chunk() * PER_CHUNK * element_stride;
    }

    static DEVICE u32 own_place() { return offset(own_line(), own_chunk()); }
    // From there to its chunk in a later line.
    static DEVICE u32 moved(u32 place, int lines) { return (place ^ twist(lines) * 16) + lines * LINE_BYTES; }

    // What lies past K becomes zeros. Rows that do not exist may hold anything, since they reach no output.
    template <bool TRANSPOSED>
    static DEVICE void fill(u32 panel, Source source) {
        const int bytes = clamped(source.bytes - 16 * own_chunk(), 16), lines = source.lines - own_line();
#pragma unroll 1
        for (int line = 0; line < (TRANSPOSED ? LINES : smaller(lines, LINES)); line += LINE_STEP) {
            fill_part(moved(panel + own_place(), line), source, line < lines ? bytes : 0);
            source.from += LINE_STEP * source.line_stride;
        }
    }

   private:
    static DEVICE void fill_part(u32 to, const Source& source, int bytes) {
        if (source.piece == CHUNK) return copy_part_of_quad(to, source.from, bytes);
        if (source.piece == WORD) {
#pragma unroll
            for (int i = 0; i < 16; i += 4) copy_part_of_word(to + i, source.from + i, clamped(bytes - i, 4));
            return;
        }
        u32 words[4] = {};
        const char* from = source.from;
#pragma unroll
        for (int i = 0; i < 16; i += ELEMENT_BYTES, from += source.element_stride) {
            pin(from);  // or the compiler keeps every element's offset
            if (i >= bytes) continue;
            const u32 bits = ELEMENT_BYTES == 1   ? *(const u8*)from
                             : ELEMENT_BYTES == 2 ? *(const u16*)from
                                                  : *(const u32*)from;
            words[i / 4] |= bits << i % 4 * 8;
        }
        store_shared_words(to, {int(words[0]), int(words[1]), int(words[2]), int(words[3])});
    }
};
