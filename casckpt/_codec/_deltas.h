/* Dense and sparse deltas: `subtract`, `add`, `find_changes`, `gather` and `scatter` of transforms.py. */

enum { UNSHIFTED, SHIFTED, GROUPED, SIEVES = 3 };

/* One word of every element: the whole element, or half of a float64. */
typedef struct { int width, offset, mantissa; u32 slope; } Column;

INLINE int word_size(Column column) { return column.width == 8 ? 4 : column.width; }
INLINE u32 sign_bit(Column column) { return (u32)1 << (8 * word_size(column) - 1); }
INLINE u32 exponent(u32 word, Column column) { return (word & (sign_bit(column) - 1)) >> column.mantissa; }

INLINE u32 load_word(const u8 *elements, size_t i, Column column) {
    const u8 *at = elements + i * column.width + column.offset;
    u16 half;
    u32 word;
    if (column.width == 1) return *at;
    if (column.width == 2) return memcpy(&half, at, 2), half;
    return memcpy(&word, at, 4), word;
}

INLINE void store_word(u8 *elements, size_t i, Column column, u32 word) {
    u8 *at = elements + i * column.width + column.offset;
    u16 half = (u16)word;
    if (column.width == 1) *at = (u8)word;
    else if (column.width == 2) memcpy(at, &half, 2);
    else memcpy(at, &word, 4);
}

INLINE u32 describe_change(u32 word, u32 base, Column column, u32 *extra, u32 *length) {
    const u32 sign = sign_bit(column);
    int32_t difference = (int32_t)((word & (sign - 1)) - (base & (sign - 1)));
    u32 distance = (u32)(difference ^ difference >> 31), as_bits;
    /* AVX2 cannot count leading zeros, but a conversion to float does. The mask stops it rounding up. */
    float as_float = (float)(int32_t)((distance & ~(distance >> 1)) | 2);
    memcpy(&as_bits, &as_float, 4);
    *length = (as_bits >> 23) - 128;
    u32 top = distance >> *length;
    *extra = distance - (top << *length);
    u32 bucket = top + 2 * *length + (2 * exponent(base, column) & column.slope);
    return (bucket & 63) | ((u32)(difference >> 31) & 64) | ((word ^ base) & sign ? 128 : 0);
}

INLINE int choose_context(const Job *job, Column column) {
    u32 seen[2][256] = {{0}}, matches[2] = {0}, extra, length;
    for (size_t k = 0; k < sample_count(job->count); k++) {
        size_t i = sample_at(k, job->count);
        u32 word = load_word(job->plain.at, i, column), base = load_word(job->base.at, i, column);
        for (int shifted = 0; shifted < 2; shifted++) {
            column.slope = shifted ? ~(u32)0 : 0;
            matches[shifted] += seen[shifted][describe_change(word, base, column, &extra, &length)]++;
        }
    }
    if (column.width < 4 && seen[0][0] > sample_count(job->count) / 16) return GROUPED;
    return matches[1] > matches[0] ? SHIFTED : UNSHIFTED;
}

/* For the reason given at LOADS_FIRST, these loops fetch eight elements at once, and find a tile's places first. */

INLINE void list_groups(const u8 *bases, size_t n, Column column, u8 *groups) {
    NO_OVERLAP for (size_t i = 0; i < n; i++) groups[i] = (u8)exponent(load_word(bases, i, column), column);
}

INLINE void find_group_starts(const Job *job, Column column, u32 next[256]) {
    u32 sizes[8][256] = {{0}}, start = 0;
    u8 groups[TILE];
    for (size_t done = 0; done < job->count; done += TILE) {
        size_t n = smaller(TILE, job->count - done), i;
        list_groups(job->base.at + done * column.width, n, column, groups);
        for (i = 0; i + 8 <= n; i += 8) {
            u64 eight = load64(groups + i);
            for (int k = 0; k < 8; k++) sizes[k][(u8)(eight >> 8 * k)]++;
        }
        for (; i < n; i++) sizes[0][groups[i]]++;
    }
    for (int group = 0; group < 256; group++) {
        next[group] = start;
        for (int k = 0; k < 8; k++) start += sizes[k][group];
    }
}

INLINE void find_places(const u8 *bases, size_t n, Column column, u32 next[256], u32 *places) {
    u8 groups[TILE];
    size_t i;
    list_groups(bases, n, column, groups);
    for (i = 0; i + 8 <= n; i += 8) {
        u64 eight = load64(groups + i);
        for (int k = 0; k < 8; k++) places[i + k] = next[(u8)(eight >> 8 * k)]++;
    }
    for (; i < n; i++) places[i] = next[groups[i]]++;
}

/* The sieves work in place, eight symbols at a time, and need SLACK bytes after `symbols`. */
static const u8 COMMON_SYMBOLS[SIEVES] = {0, 1, 64};

/* Turns eight bits into eight bytes of 0 or 1. Multiplying the result by ONES gives their running totals. */
INLINE u64 spread(u8 bits) { return ((bits * ONES & 0x8040201008040201u) + 127 * ONES) >> 7 & ONES; }

INLINE size_t sieve(u8 *symbols, size_t count, u8 *coded) {
    size_t used = 0;
    for (int s = 0; s < SIEVES; s++) {
        u8 *kept = symbols;
        memset(symbols + count, COMMON_SYMBOLS[s], SLACK);
        for (size_t i = 0; i < count; i += 8) {
            u64 eight = load64(symbols + i), unlike = eight ^ COMMON_SYMBOLS[s] * ONES;
            u64 others = (((unlike & 127 * ONES) + 127 * ONES) | unlike) >> 7 & ONES, totals = others * ONES;
            coded[used++] = (u8)(others * 0x0102040810204080u >> 56);
            if (!others) continue;
            for (int k = 0; k < 8; k++) kept[(u8)(totals << 8 >> 8 * k)] = (u8)(eight >> 8 * k);
            kept += totals >> 56;
        }
        count = (size_t)(kept - symbols);
    }
    memcpy(coded + used, symbols, count);
    return used + count;
}

INLINE int unsieve(Span coded, size_t count, u8 *symbols) {
    size_t counts[SIEVES + 1] = {count}, used = 0;
    for (int s = 0; s < SIEVES; s++) {
        const size_t stop = used + bitmap_size(counts[s]);
        if (stop > coded.size || (counts[s] % 8 && coded.at[stop - 1] >> counts[s] % 8)) return 0;
        size_t others = 0;
        for (; used < stop; used++) others += spread(coded.at[used]) * ONES >> 56;
        counts[s + 1] = others;
    }
    if (coded.size - used != counts[SIEVES]) return 0;
    /* Each pass expands a list in place. All the lists end at the same address, so writing never overtakes reading. */
    memcpy(symbols + count - counts[SIEVES], coded.at + used, counts[SIEVES]);
    for (int s = SIEVES - 1; s >= 0; s--) {
        const u8 *kept = symbols + count - counts[s + 1];
        u8 *grown = symbols + count - counts[s];
        used -= bitmap_size(counts[s]);
        for (size_t i = 0; i < counts[s]; i += 8) {
            u64 others = spread(coded.at[used + i / 8]), totals = others * ONES, eight = 0;
            if (others)
                for (int k = 0; k < 8; k++) eight |= (u64)kept[(u8)(totals << 8 >> 8 * k)] << 8 * k;
            eight = (eight & others * 255) | (others ^ ONES) * COMMON_SYMBOLS[s];
            kept += totals >> 56;
            memcpy(grown + i, &eight, 8);
        }
    }
    return 1;
}

/* Extra bits are moved two elements at a time. That needs each length to be 28 or less, so that a pair and the
 * seven bits that may be pending fit in a word. This tests eight lengths at once. */
INLINE int too_long_for_pairs(u64 lengths) { return ((lengths + 0x6363636363636363u) & 0x8080808080808080u) != 0; }

INLINE void subtract_column(Job *job, Column column, u8 *symbols, u32 *next, BitWriter *writer) {
    u8 unsorted[TILE], lengths[TILE];
    u32 extras[TILE], places[TILE];
    for (size_t done = 0; done < job->count; done += TILE) {
        const size_t n = smaller(TILE, job->count - done);
        const u8 *plain = job->plain.at + done * column.width, *bases = job->base.at + done * column.width;
        u8 *tile = next ? unsorted : symbols + done;
        NO_OVERLAP for (size_t i = 0; i < n; i++) {
            u32 length, word = load_word(plain, i, column), base = load_word(bases, i, column);
            tile[i] = (u8)describe_change(word, base, column, &extras[i], &length);
            lengths[i] = (u8)length;
        }
        for (size_t i = n; i % 8; i++) extras[i] = lengths[i] = 0;
        for (size_t i = 0; i < n; i += 8) {
            u64 eight = load64(lengths + i), sums = eight + (eight >> 8), pairs[4];
            if (!eight) continue;
            if (too_long_for_pairs(eight)) {
                for (int k = 0; k < 8; k++) put_bits(writer, extras[i + k], lengths[i + k]);
                continue;
            }
            for (int k = 0; k < 4; k++)
                pairs[k] = extras[i + 2 * k] | (u64)extras[i + 2 * k + 1] << (eight >> 16 * k & 63);
            for (int k = 0; k < 4; k++) put_bits(writer, pairs[k], (u8)(sums >> 16 * k));
        }
        if (!next) continue;
        find_places(bases, n, column, next, places);
        size_t i;
        for (i = 0; i + 8 <= n; i += 8) {
            u64 eight = load64(tile + i);
            u32 at[8];
            for (int k = 0; k < 8; k++) at[k] = places[i + k];
            for (int k = 0; k < 8; k++) symbols[at[k]] = (u8)(eight >> 8 * k);
        }
        for (; i < n; i++) symbols[places[i]] = tile[i];
    }
}

/* Takes the position in the extra bits, and returns it advanced: past their end, if they run out. */
INLINE u64 add_column(Job *job, Column column, const u8 *symbols, u32 *next, u64 position) {
    u8 unsorted[TILE], buckets[TILE], lengths[TILE], padded[4 * TILE + SLACK];
    u32 extras[TILE] = {0}, places[TILE];
    for (size_t done = 0; done < job->count && position <= 8 * (u64)job->raw.size; done += TILE) {
        const size_t n = smaller(TILE, job->count - done), left = job->raw.size - (size_t)(position / 8);
        const u8 *bases = job->base.at + done * column.width, *tile = next ? unsorted : symbols + done;
        const u8 *in = job->raw.at + position / 8;
        u8 *plain = job->plain.at + done * column.width;
        if (left < sizeof padded) {
            memset(padded, 0, sizeof padded);
            in = memcpy(padded, in, left);
        }
        if (next) {
            find_places(bases, n, column, next, places);
            for (size_t i = 0; i < n; i++) unsorted[i] = symbols[places[i]];
        }
        for (size_t i = 0; i < n; i++) {
            buckets[i] = (tile[i] - (2 * exponent(load_word(bases, i, column), column) & column.slope)) & 63;
            lengths[i] = (u8)((buckets[i] < 2 ? 2 : buckets[i]) / 2 - 1);
        }
        for (size_t i = n; i % 8; i++) lengths[i] = 0;
        size_t bit = position % 8;
        for (size_t i = 0; i < n; i += 8) {
            u64 eight = load64(lengths + i), sums = eight + (eight >> 8);
            if (!eight) continue;
            if (too_long_for_pairs(eight))
                for (int k = 0; k < 8; k++) {
                    extras[i + k] = (u32)(load64(in + bit / 8) >> bit % 8);
                    bit += lengths[i + k];
                }
            else
                for (int k = 0; k < 4; k++) {
                    u64 pair = load64(in + bit / 8) >> bit % 8;
                    extras[i + 2 * k] = (u32)pair;
                    extras[i + 2 * k + 1] = (u32)(pair >> (eight >> 16 * k & 63));
                    bit += (u8)(sums >> 16 * k);
                }
        }
        position += bit - position % 8;
        NO_OVERLAP for (size_t i = 0; i < n; i++) {
            const u32 sign = sign_bit(column), base = load_word(bases, i, column);
            u32 length = lengths[i], symbol = tile[i], extra = extras[i] - (extras[i] >> length << length);
            u32 distance = (buckets[i] - 2 * length) << length | extra;
            u32 magnitude = (base + (distance ^ (0 - (symbol >> 6 & 1)))) & (sign - 1);
            store_word(plain, i, column, magnitude | ((base ^ (0 - (symbol >> 7))) & sign));
        }
    }
    return position;
}

INLINE void delta(Job *job, const int width) {
    const size_t count = job->count, symbol_count = width == 8 ? 2 * count : count;
    const Column low = {width, 0, 0, 0};
    Column high = {width, width == 8 ? 4 : 0, job->mantissa % 32, 0};
    if (job->task == SUBTRACT) job->context = choose_context(job, high);
    u32 starts[256], *next = width < 4 && job->context == GROUPED ? starts : NULL;
    u8 *symbols = next ? job->work.at : job->coded.at;
    if (next) find_group_starts(job, high, next);
    else if (job->context == SHIFTED) high.slope = ~(u32)0;

    if (job->task == SUBTRACT) {
        BitWriter writer = {job->raw.at, 0, 0};
        if (width == 8) subtract_column(job, low, symbols + count, NULL, &writer);
        subtract_column(job, high, symbols, next, &writer);
        put_bits(&writer, 0, 7);
        job->raw.size = (size_t)(writer.at - job->raw.at);
        job->coded.size = next ? sieve(symbols, count, job->coded.at) : symbol_count;
    } else if (next ? unsieve(job->coded, count, symbols)
                    : (unsigned)job->context <= SHIFTED && job->coded.size == symbol_count) {
        u64 position = width == 8 ? add_column(job, low, symbols + count, NULL, 0) : 0;
        job->damaged = (add_column(job, high, symbols, next, position) + 7) / 8 != job->raw.size;
    } else job->damaged = 1;
}

/* ---- Sparse delta ---- */

#define DEFINE_SPARSE(WORD)                                                                       \
    INLINE void find_changes_##WORD(Job *job) {                                                   \
        u8 differs[TILE], *const gaps = job->gaps.at;                                             \
        const size_t room = job->gaps.size;                                                       \
        size_t used = 0, next = 0;                                                                \
        job->damaged = 1;                                                                         \
        for (size_t done = 0; done < job->count; done += TILE) {                                  \
            const size_t n = smaller(TILE, job->count - done);                                    \
            const u8 *plain = job->plain.at + done * sizeof(WORD), *bases = job->base.at + done * sizeof(WORD); \
            NO_OVERLAP for (size_t i = 0; i < n; i++) {                                           \
                WORD word, base;                                                                  \
                memcpy(&word, plain + i * sizeof word, sizeof word);                              \
                memcpy(&base, bases + i * sizeof base, sizeof base);                              \
                differs[i] = word != base;                                                        \
            }                                                                                     \
            memset(differs + n, 0, TILE - n);                                                     \
            for (size_t i = 0; i < n; i += 64) {                                                  \
                u64 bits = 0;                                                                     \
                for (int k = 0; k < 8; k++)                                                       \
                    bits |= load64(differs + i + 8 * k) * 0x0102040810204080u >> 56 << 8 * k;     \
                for (; bits; bits &= bits - 1) {                                                  \
                    const size_t at = done + i + lowest_set_bit(bits);                            \
                    for (; at - next > LONGEST_GAP && used < room; next += LONGEST_GAP + 1)       \
                        gaps[used++] = LONGEST_GAP;                                               \
                    if (used == room) return;                                                     \
                    gaps[used++] = (u8)(at - next);                                               \
                    next = at + 1;                                                                \
                }                                                                                 \
            }                                                                                     \
        }                                                                                         \
        job->gaps.size = used;                                                                    \
        job->damaged = 0;                                                                         \
    }                                                                                             \
                                                                                                  \
    INLINE void sparse_##WORD(Job *job) {                                                         \
        const u8 *const gaps = job->gaps.at;                                                      \
        u8 *const plain = job->plain.at, *const picked = job->picked.at;                          \
        const size_t count = job->gaps.size;                                                      \
        u64 reach = count;                                                                        \
        if (job->task == FIND_CHANGES) { find_changes_##WORD(job); return; }                      \
        for (size_t i = 0; i < count; i++) reach += gaps[i];                                      \
        if ((job->damaged = reach > job->count)) return;                                          \
        if (job->task == GATHER)                                                                  \
            for (size_t i = 0, skipped = 0; i < count; i++)                                       \
                memcpy(picked + i * sizeof(WORD), plain + (i + (skipped += gaps[i])) * sizeof(WORD), sizeof(WORD)); \
        else                                                                                      \
            for (size_t i = 0, skipped = 0; i < count; i++)                                       \
                memcpy(plain + (i + (skipped += gaps[i])) * sizeof(WORD), picked + i * sizeof(WORD), sizeof(WORD)); \
    }

DEFINE_SPARSE(u8)
DEFINE_SPARSE(u16)
DEFINE_SPARSE(u32)
DEFINE_SPARSE(u64)
