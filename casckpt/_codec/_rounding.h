/* The rounding of rounding.py, byte for byte, but fast. That file explains it. */

enum { ROUNDING_TILE = 4096, INFINITY_BITS = 0x7F800000, NAN_BITS = 0x7FC00000 };

/* A bfloat16 is the upper half of a float32. */
INLINE u32 load_as_float32(const u8 *values, size_t i, const int width) {
    u16 half;
    u32 word;
    if (width == 2) return memcpy(&half, values + 2 * i, 2), (u32)half << 16;
    return memcpy(&word, values + 4 * i, 4), word;
}

INLINE u32 scrambled(u32 word) {
    word = (word ^ word >> 16) * 0x85EBCA6Bu;
    return (word ^ word >> 13) * 0xC2B2AE35u;
}

INLINE u32 seed_of(const u8 *tile, size_t n, const int width) {
    u32 seed = 0;
    for (u32 i = 0; i < (u32)n; i++) {
        const u32 word = load_as_float32(tile, i, width);
        seed += (word ^ word >> 16) * (2 * i + 1);
    }
    return scrambled(seed);
}

INLINE void round_tiles(const u8 *values, size_t count, const int width, int bits, u8 *out) {
    const u32 step = (u32)1 << (23 - bits), largest = INFINITY_BITS - step;
    for (size_t done = 0; done < count; done += ROUNDING_TILE) {
        const size_t n = smaller(ROUNDING_TILE, count - done);
        const u8 *tile = values + done * width;
        u32 counter = seed_of(tile, n, width);
        for (size_t i = 0; i < n; i++, counter++) {
            const u32 word = load_as_float32(tile, i, width);
            const int32_t magnitude = (int32_t)(word & 0x7FFFFFFF);
            u32 rounded = ((u32)magnitude + (scrambled(counter) >> (9 + bits))) & (0 - step);
            rounded = rounded < step ? step : rounded;
            rounded = rounded > largest ? largest : rounded;
            rounded = magnitude == 0 || magnitude == INFINITY_BITS ? (u32)magnitude : rounded;
            rounded = magnitude > INFINITY_BITS ? NAN_BITS : rounded;
            const u16 half = (u16)((rounded | (word & 0x80000000u)) >> 16);
            memcpy(out + 2 * (done + i), &half, 2);
        }
    }
}

KERNEL(round_values, (Span values, int width, int bits, u8 *out), (values, width, bits, out)) {
    if (width == 2) round_tiles(values.at, values.size / 2, 2, bits, out);
    else round_tiles(values.at, values.size / 4, 4, bits, out);
    return 1;
}
