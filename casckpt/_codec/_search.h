/* `has_match` of finiteness.py, as fast as memory can be read. */

enum { PAGE_BYTES = 4096, PAGES = 8, BLOCK_WORDS = PAGES * PAGE_BYTES / 8 };

/* A word holds several elements, and `ones` has the lowest bit of each. Subtracting it sets a top bit that was clear
 * only in an element that was zero, or in one above such an element. So one loop serves every width. */
INLINE u64 matches_in(const u8 *at, u64 mask, u64 wanted, u64 ones) {
    const u64 word = (load64(at) & mask) ^ wanted;
    return (word - ones) & ~word;
}

/* Backwards, since the end of a chunk that was just hashed is still in the cache. And several pages at a time, since
 * the CPU fetches ahead within each page by itself. */
INLINE u64 search(const u8 *values, size_t words, u64 mask, u64 wanted, u64 ones) {
    u64 found = 0;
    for (; words >= BLOCK_WORDS; words -= BLOCK_WORDS) {
        const u8 *block = values + 8 * (words - BLOCK_WORDS);
        for (size_t i = 0; i < PAGE_BYTES / 8; i++)
            for (size_t page = 0; page < PAGES; page++)
                found |= matches_in(block + page * PAGE_BYTES + 8 * i, mask, wanted, ones);
    }
    for (size_t i = 0; i < words; i++) found |= matches_in(values + 8 * i, mask, wanted, ones);
    return found;
}

KERNEL(any_matches, (Span values, int width, u64 mask, u64 wanted), (values, width, mask, wanted)) {
    const u64 ones = width == 8 ? 1 : UINT64_MAX / (((u64)1 << 8 * width) - 1);
    mask *= ones;
    wanted *= ones;
    u64 found = search(values.at, values.size / 8, mask, wanted, ones), last = ~wanted;
    /* The last word is filled up with elements that cannot match. */
    if (values.size % 8) memcpy(&last, values.at + values.size / 8 * 8, values.size % 8);
    found |= matches_in((const u8 *)&last, mask, wanted, ones);
    return (found & ones << (8 * width - 1)) != 0;
}
