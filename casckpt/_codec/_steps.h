/* The steps of 8- and 16-bit elements that changed: steps.py, but fast. */

enum { ESCAPE = 0x80, STEP_TILE = 2048, APPLIED_AT_A_TIME = 16 << 10 };

/* A bit for each of 64 elements, which is set if it differs. */
INLINE u64 differing(const u8 *a, const u8 *b, const int width) {
    u64 same = 0;
#if defined(WITH_AVX2)
    /* SSE2, which every x86-64 has, already outruns the memory. */
    const __m128i *const x = (const __m128i *)a, *const y = (const __m128i *)b;
    for (int k = 0; k < 4; k++) {
        __m128i equal = _mm_cmpeq_epi8(_mm_loadu_si128(x + k), _mm_loadu_si128(y + k));
        if (width == 2)
            equal = _mm_packs_epi16(_mm_cmpeq_epi16(_mm_loadu_si128(x + 2 * k), _mm_loadu_si128(y + 2 * k)),
                                    _mm_cmpeq_epi16(_mm_loadu_si128(x + 2 * k + 1), _mm_loadu_si128(y + 2 * k + 1)));
        same |= (u64)_mm_movemask_epi8(equal) << 16 * k;
    }
#elif defined(WITH_NEON)
    uint8x16_t equal[4];
    for (int k = 0; k < 4; k++) {
        if (width == 1) equal[k] = vceqq_u8(vld1q_u8(a + 16 * k), vld1q_u8(b + 16 * k));
        else {
            const uint8x16x2_t x = vld2q_u8(a + 32 * k), y = vld2q_u8(b + 32 * k);
            equal[k] = vandq_u8(vceqq_u8(x.val[0], y.val[0]), vceqq_u8(x.val[1], y.val[1]));
        }
        equal[k] = vandq_u8(equal[k], vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201u)));
    }
    const uint8x16_t sums = vpaddq_u8(vpaddq_u8(equal[0], equal[1]), vpaddq_u8(equal[2], equal[3]));
    same = vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
#else
    u8 equal[64];
    for (int i = 0; i < 64; i++) equal[i] = load(a + i * width, width) == load(b + i * width, width);
    for (int k = 0; k < 8; k++) same |= load64(equal + 8 * k) * 0x0102040810204080u >> 56 << 8 * k;
#endif
    return ~same;
}

/* Lists the places in a tile that differ, and returns how many there are. It writes up to three more. */
INLINE size_t list_changes(const u8 *plain, const u8 *base, size_t n, const int width, u32 *places) {
    u64 masks[STEP_TILE / 64];
    size_t found = 0, i = 0;
    for (size_t at = 0; at + 64 <= n; at += 64)
        masks[at / 64] = differing(plain + at * width, base + at * width, width);
    for (; i + 64 <= n; i += 64) {
        u64 bits = masks[i / 64];
        /* The next tile arrives while this one is gone through. */
        for (int line = 0; line < width; line++) {
            PREFETCH(plain, (STEP_TILE + i) * width + 64 * line);
            PREFETCH(base, (STEP_TILE + i) * width + 64 * line);
        }
        u32 *next = places + found;
        found += set_bits(bits);
        /* Four at a time, whether there are that many or not, as the CPU cannot predict their number. */
        do for (int k = 0; k < 4; k++, bits &= bits - 1) *next++ = (u32)i + lowest_set_bit(bits | (u64)1 << 63);
        while (bits);
    }
    for (; i < n; i++) if (memcmp(plain + i * width, base + i * width, width)) places[found++] = (u32)i;
    return found;
}

INLINE int find_steps_of(Job *job, const int width, Span parts[2]) {
    const size_t room = job->count / 2;
    u8 *const gaps = job->coded.at, *const steps = gaps + room, *large = job->raw.at;
    u32 places[STEP_TILE + 4];
    size_t used = 0, next = 0;
    for (size_t done = 0; done < job->count; done += STEP_TILE) {
        const u8 *const plain = job->plain.at + done * width, *const base = job->base.at + done * width;
        const size_t found = list_changes(plain, base, smaller(STEP_TILE, job->count - done), width, places);
        for (size_t i = 0; i < found; i++) {
            const size_t place = places[i];
            size_t gap = done + place - next;
            u16 step = (u16)(load(plain + place * width, width) - load(base + place * width, width));
            for (; RARELY(gap > LONGEST_GAP) && used < room; gap -= LONGEST_GAP + 1)
                gaps[used] = LONGEST_GAP, steps[used++] = 0;
            if (RARELY(used == room)) return 0;
            if (RARELY(width == 2 && (u16)(step + 127) > 254)) large = store(large, step, 2), step = ESCAPE;
            gaps[used] = (u8)gap;
            steps[used++] = (u8)step;
            next = done + place + 1;
        }
    }
    job->raw.size = (size_t)(large - job->raw.at);
    parts[0] = (Span){gaps, used};
    parts[1] = (Span){steps, used};
    return used && job->raw.size / 2 <= used / 8;
}

/* Fills in the gaps and the steps, and the raw part with the large steps. Fails if steps do not suit the chunk. */
KERNEL(find_steps, (Job *job, Span *parts), (job, parts)) {
    return job->width == 1 ? find_steps_of(job, 1, parts) : find_steps_of(job, 2, parts);
}

/* A link that is decoded and checked, and applied up to `place`. */
typedef struct { const u8 *gaps, *steps, *large; size_t left, place; } Steps;

KERNEL(open_steps, (Steps *link, Span coded, Span raw, int width, size_t count), (link, coded, raw, width, count)) {
    const size_t n = coded.size / 2;
    u32 reach = (u32)n, escapes = 0; /* The limit on a chunk's size keeps these from overflowing. */
    size_t i = 0;
    for (; i + 224 <= n; i += 224) { /* In narrow sums, of which a vector holds more. */
        u16 passed = 0;
        u8 escaped = 0;
        for (size_t k = i; k < i + 224; k++) passed += coded.at[k], escaped += coded.at[n + k] == ESCAPE;
        reach += passed, escapes += escaped;
    }
    for (; i < n; i++) reach += coded.at[i], escapes += coded.at[n + i] == ESCAPE;
    *link = (Steps){coded.at, coded.at + n, raw.at, n, 0};
    return coded.size % 2 == 0 && reach <= count && raw.size == (width == 2 ? 2 * (size_t)escapes : 0);
}

INLINE void add_to(u8 *element, int width, int step) { store(element, load(element, width) + step, width); }

INLINE int has_escape(u64 steps) { return (((steps ^ ESCAPE * ONES) - ONES) & steps & 128 * ONES) != 0; }

/* Applies the link as far as `stop`, or a little further. */
INLINE void apply_until(Steps *link, u8 *out, size_t stop, const int width) {
    const u8 *gaps = link->gaps, *steps = link->steps;
    size_t left = link->left, place = link->place;
    while (left && place < stop) {
        for (; left >= 8 && place < stop && !(width == 2 && has_escape(load64(steps))); left -= 8) {
            size_t places[8];
            for (int k = 0; k < 8; k++) places[k] = place += *gaps++;
            LOADS_FIRST;
            for (int k = 0; k < 8; k++) add_to(out + (places[k] + k) * width, width, (int8_t)*steps++);
            place += 8;
        }
        for (int k = 0; k < 8 && left && place < stop; k++, left--) {
            int step = (int8_t)*steps;
            if (*steps++ == ESCAPE && width == 2) step = (int)load(link->large, 2), link->large += 2;
            place += *gaps++;
            add_to(out + place++ * width, width, step);
        }
    }
    *link = (Steps){gaps, steps, link->large, left, place};
}

/* All the links pass over one tile before the next is fetched. Sums do not depend on their order. */
KERNEL(apply_steps, (Steps *links, size_t count, Span out, int width), (links, count, out, width)) {
    for (size_t stop = APPLIED_AT_A_TIME; stop < out.size + APPLIED_AT_A_TIME; stop += APPLIED_AT_A_TIME)
        for (size_t i = 0; i < count; i++) {
            if (width == 1) apply_until(&links[i], out.at, stop, 1);
            else apply_until(&links[i], out.at, stop / 2, 2);
        }
    return 1;
}
