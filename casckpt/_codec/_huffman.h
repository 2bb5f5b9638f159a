/* Huffman codes as zstd has them (RFC 8878, section 4.2): choosing one, describing it, and its bit streams. */

enum { LONGEST_CODE = 11, WEIGHTS = LONGEST_CODE + 1, STATE_BITS = 6, LONGEST_DESCRIPTION = 128 };

/* ---- Choosing a code ---- */

static void count_symbols(const u8 *symbols, size_t n, u32 counts[256]) {
    u32 parts[4][256] = {{0}};
    size_t i = 0;
    for (; i + 32 <= n; i += 32) {
        u64 words[4];
        for (int w = 0; w < 4; w++) words[w] = load64(symbols + i + 8 * w);
        LOADS_FIRST;
        UNROLLED for (int k = 0; k < 32; k++) parts[k % 4][(u8)(words[k / 8] >> k % 8 * 8)]++;
    }
    for (; i < n; i++) parts[0][symbols[i]]++;
    for (int s = 0; s < 256; s++) counts[s] = parts[0][s] + parts[1][s] + parts[2][s] + parts[3][s];
}

/* Fills in the length of each symbol's code, or 0. Fails if there are not two different symbols. */
static int choose_lengths(const u32 counts[256], u8 lengths[256]) {
    u32 rising[256], sizes[511], of_length[LONGEST_CODE + 1] = {0}, used = 0;
    int n = 0, parents[511], depths[511];
    for (int s = 0; s < 256; s++) {
        if (!counts[s]) continue;
        const u32 key = counts[s] << 8 | s;
        int at = n++;
        for (; at && rising[at - 1] > key; at--) rising[at] = rising[at - 1];
        rising[at] = key;
    }
    if (n < 2) return 0;
    for (int i = 0; i < n; i++) sizes[i] = rising[i] >> 8;
    for (int node = n, leaf = 0, inner = n; node < 2 * n - 1; node++) {
        sizes[node] = 0;
        for (int k = 0; k < 2; k++) {
            const int child = leaf < n && (inner == node || sizes[leaf] <= sizes[inner]) ? leaf++ : inner++;
            sizes[node] += sizes[child];
            parents[child] = node;
        }
    }
    depths[2 * n - 2] = 0;
    for (int node = 2 * n - 3; node >= 0; node--) depths[node] = depths[parents[node]] + 1;
    for (int i = 0; i < n; i++) {
        const size_t length = smaller(depths[i], LONGEST_CODE);
        of_length[length]++;
        used += 1 << (LONGEST_CODE - length);
    }
    /* Cutting the longest codes short has overfilled the tree. Hang them, one by one, beside the next longest. */
    for (; used > 1 << LONGEST_CODE; used--) {
        int length = LONGEST_CODE - 1;
        while (!of_length[length]) length--;
        of_length[LONGEST_CODE]--;
        of_length[length]--;
        of_length[length + 1] += 2;
    }
    memset(lengths, 0, 256);
    for (int i = 0, length = LONGEST_CODE; i < n; i++) {
        while (!of_length[length]) length--;
        of_length[length]--;
        lengths[(u8)rising[i]] = (u8)length;
    }
    return 1;
}

/* Lists the symbols in the order of their codes, which is longest first, and returns how many there are. */
static int order_by_code(const u8 lengths[256], u8 order[256]) {
    int next[LONGEST_CODE + 1] = {0}, n = 0;
    for (int s = 0; s < 256; s++) if (lengths[s]) next[lengths[s]]++;
    for (int length = LONGEST_CODE; length; length--) {
        const int count = next[length];
        next[length] = n;
        n += count;
    }
    for (int s = 0; s < 256; s++) if (lengths[s]) order[next[lengths[s]]++] = (u8)s;
    return n;
}

/* ---- Describing it ----
 *
 * A symbol's weight is 1 for the longest codes, one more for each bit less, and 0 without a code. The last weight
 * is left out, and the others are coded by FSE, in which each has a share of the states. */

typedef struct { u8 weight, bits, base; } State;

static void spread_states(const int shares[WEIGHTS], int state_bits, State *states) {
    const int size = 1 << state_bits, stride = size / 2 + size / 8 + 3;
    int next[WEIGHTS], at = 0;
    for (int w = 0; w < WEIGHTS; w++) {
        next[w] = shares[w];
        for (int k = 0; k < shares[w]; k++, at = (at + stride) % size) states[at].weight = (u8)w;
    }
    for (State *state = states; state < states + size; state++) {
        const int rank = next[state->weight]++;
        state->bits = (u8)(state_bits - highest_set_bit(rank));
        state->base = (u8)((rank << state->bits) - size);
    }
}

static void share_states(const u8 *weights, int n, int shares[WEIGHTS]) {
    int counts[WEIGHTS] = {0}, left = 1 << STATE_BITS, commonest = 0;
    for (int i = 0; i < n; i++) counts[weights[i]]++;
    for (int w = 0; w < WEIGHTS; w++) {
        shares[w] = counts[w] ? 1 + counts[w] * ((1 << STATE_BITS) - WEIGHTS) / n : w < 2; /* None may have all. */
        left -= shares[w];
        if (counts[w] > counts[commonest]) commonest = w;
    }
    shares[commonest] += left;
}

static u8 *put_shares(const int shares[WEIGHTS], u8 *out) {
    BitWriter writer = {out, 0, 0};
    put_bits(&writer, STATE_BITS - 5, 4);
    for (int w = 0, left = (1 << STATE_BITS) + 1; left > 1;) {
        const int bits = highest_set_bit(left), spare = (2 << bits) - 1 - left, value = shares[w] + 1;
        put_bits(&writer, value + (value >> bits ? spare : 0), bits + (value >= spare));
        left -= shares[w];
        if (shares[w++]) continue;
        int zeros = 0;
        for (; !shares[w]; w++) zeros++;
        for (; zeros >= 0; zeros -= 3) put_bits(&writer, smaller(zeros, 3), 2);
    }
    put_bits(&writer, 0, 7);
    return writer.at;
}

/* Needs room for twice LONGEST_DESCRIPTION. Returns the size, or 0 if it is too long. */
static size_t describe_code(const u8 lengths[256], u8 *out) {
    u8 weights[256] = {0}, by_rank[WEIGHTS][2 << STATE_BITS];
    int longest = 0, n = 0, shares[WEIGHTS], next[WEIGHTS], state[2];
    State states[1 << STATE_BITS];
    for (int s = 0; s < 256; s++) if (lengths[s] > longest) longest = lengths[s];
    for (int s = 0; s < 256; s++) if (lengths[s]) weights[n = s] = (u8)(longest + 1 - lengths[s]);
    if (n <= 24) { /* Four bits each. */
        weights[n] = 0;
        out[0] = (u8)(127 + n);
        for (int i = 0; i < n; i += 2) out[1 + i / 2] = (u8)(weights[i] << 4 | weights[i + 1]);
        return 1 + (n + 1) / 2;
    }
    share_states(weights, n, shares);
    spread_states(shares, STATE_BITS, states);
    memcpy(next, shares, sizeof next);
    for (int at = 0; at < 1 << STATE_BITS; at++) by_rank[states[at].weight][next[states[at].weight]++] = (u8)at;
    /* Two states take turns. They are read from the end, so the last weight is written first. */
    BitWriter writer = {put_shares(shares, out + 1), 0, 0};
    for (int i = n - 1; i >= 0; i--) {
        const int share = shares[weights[i]];
        int rank = share;
        if (i < n - 2) {
            const int after = state[i % 2] + (1 << STATE_BITS);
            int bits = STATE_BITS - highest_set_bit(share);
            bits -= after >> bits < share;
            put_bits(&writer, after & ((1 << bits) - 1), bits);
            rank = after >> bits;
        }
        state[i % 2] = by_rank[weights[i]][rank];
    }
    put_bits(&writer, state[1] | (state[0] | 1 << STATE_BITS) << STATE_BITS, 2 * STATE_BITS + 1);
    put_bits(&writer, 0, 7);
    const size_t size = (size_t)(writer.at - out);
    out[0] = (u8)(size - 1);
    return size <= LONGEST_DESCRIPTION ? size : 0;
}

INLINE int bits_at(const u8 *bytes, int position, int count) {
    return (int)(load64(bytes + position / 8) >> position % 8) & ((1 << count) - 1);
}

/* Returns the number of weights, or 0 if they are not as `describe_code` writes them. */
static int read_coded_weights(const u8 *from, int size, u8 weights[257]) {
    u8 in[LONGEST_DESCRIPTION + 32] = {0};
    int shares[WEIGHTS] = {0}, position = 4, state[2];
    State states[1 << STATE_BITS];
    memcpy(in, from, size);
    if (!size || !in[size - 1] || in[0] % 16 != STATE_BITS - 5) return 0;
    for (int w = 0, left = (1 << STATE_BITS) + 1; left > 1;) {
        const int bits = highest_set_bit(left), spare = (2 << bits) - 1 - left;
        int value = bits_at(in, position, bits);
        if (value >= spare && bits_at(in, position++ + bits, 1)) value += (1 << bits) - spare;
        position += bits;
        if (w >= WEIGHTS || !value) return 0;
        left -= shares[w++] = value - 1;
        for (int zeros = 3; value == 1 && zeros == 3 && w < WEIGHTS; position += 2)
            w += zeros = bits_at(in, position, 2);
    }
    spread_states(shares, STATE_BITS, states);
    const int start = (position + 7) / 8 * 8;
    position = 8 * (size - 1) + highest_set_bit(in[size - 1]) - 2 * STATE_BITS;
    if (position < start) return 0;
    state[0] = bits_at(in, position + STATE_BITS, STATE_BITS);
    state[1] = bits_at(in, position, STATE_BITS);
    for (int n = 0; n < 254; n++) {
        const State now = states[state[n % 2]];
        weights[n] = now.weight;
        if ((position -= now.bits) < start) return weights[n + 1] = states[state[(n + 1) % 2]].weight, n + 2;
        state[n % 2] = now.base + bits_at(in, position, now.bits);
    }
    return 0;
}

/* Undoes `describe_code`. Returns the size of the description, or 0. */
static size_t read_code(Span in, u8 lengths[256]) {
    u8 weights[257] = {0};
    if (!in.size) return 0;
    int n = in.at[0] - 127, total = 0, lightest = 0;
    const size_t size = 1 + (n > 0 ? (n + 1) / 2 : in.at[0]);
    if (size > in.size) return 0;
    for (int i = 0; i < n; i++) weights[i] = in.at[1 + i / 2] >> (i % 2 ? 0 : 4) & 15;
    if (n <= 0) n = read_coded_weights(in.at + 1, in.at[0], weights);
    for (int i = 0; i < n; i++) total += 1 << weights[i] >> 1;
    if (!total || total >> LONGEST_CODE) return 0;
    const int longest = highest_set_bit(total) + 1, rest = (1 << longest) - total;
    weights[n] = (u8)(highest_set_bit(rest) + 1);
    for (int s = 0; s < 256; s++) {
        lengths[s] = (u8)(weights[s] ? longest + 1 - weights[s] : 0);
        lightest += weights[s] == 1;
    }
    return lightest && !(rest & (rest - 1)) ? size : 0;
}

/* ---- Writing a stream ---- */

/* An entry has a symbol's bits at its top, and their number in its lowest byte. */
typedef struct { u8 lengths[256]; u64 entries[256]; } Code;

static void assign_bits(Code *code) {
    u8 order[256];
    for (int i = 0, n = order_by_code(code->lengths, order), next = 0; i < n; i++) {
        code->entries[order[i]] = (u64)next << (64 - LONGEST_CODE) | code->lengths[order[i]];
        next += 1 << (LONGEST_CODE - code->lengths[order[i]]);
    }
}

/* A stream is read from its end, where a set bit marks the start. Returns its size. */
KERNEL(write_stream, (const Code *code, const u8 *symbols, size_t n, u8 *out), (code, symbols, n, out)) {
    BitWriter writer = {out, 0, 0};
    for (; n >= 10; n -= 10) {
        u64 bits[2] = {0}, lengths[2] = {0};
        UNROLLED for (int k = 9; k >= 0; k--) {
            const u64 entry = code->entries[symbols[n - 10 + k]];
            bits[k / 5] = bits[k / 5] >> (entry & 63) | entry;
            lengths[k / 5] += entry;
        }
        for (int k = 1; k >= 0; k--) put_bits(&writer, bits[k] >> (0 - lengths[k]) % 64, (u8)lengths[k]);
    }
    while (n--) {
        const u64 entry = code->entries[symbols[n]];
        put_bits(&writer, entry >> (64 - (u8)entry), (u8)entry);
    }
    put_bits(&writer, 1, 8);
    return (size_t)(writer.at - out);
}

/* ---- Reading streams ----
 *
 * One look at the next LONGEST_CODE bits gives all the symbols that they hold, up to four. An entry has the bits that
 * those take in its byte 0, their number in byte 1, and the symbols from byte 4 on. */

enum { AT_ONCE = 4, LOOKUPS = 5 };

typedef struct { u64 entries[1 << LONGEST_CODE]; u8 lengths[256]; } Table;

/* Each round puts one more symbol in front of the entries of the round before. Those for `bits` bits start at
 * `1 << bits`. Only as many bits are needed as the symbols in front can leave. */
KERNEL(build_table, (Table *table), (table)) {
    u64 rounds[2][1 << LONGEST_CODE];
    u8 order[256];
    const int n = order_by_code(table->lengths, order), shortest = table->lengths[order[n - 1]];
    for (int round = 0; round < AT_ONCE; round++) {
        const int most = LONGEST_CODE - (AT_ONCE - 1 - round) * shortest, is_last = round == AT_ONCE - 1;
        for (int bits = is_last ? most : 0; bits <= most; bits++) {
            u64 *const entries = is_last ? table->entries : rounds[round % 2] + (1 << bits);
            size_t left = (size_t)1 << bits;
            for (int i = n - 1; i >= 0 && table->lengths[order[i]] <= bits; i--) {
                const int length = table->lengths[order[i]];
                const size_t span = (size_t)1 << (bits - length);
                const u64 first = (u64)order[i] << 32 | 1 << 8 | length, *const rest = rounds[(round + 1) % 2] + span;
                left -= span;
                NO_OVERLAP for (size_t k = 0; k < span; k++)
                    entries[left + k] = first + (round ? rest[k] >> 32 << 40 | (u32)rest[k] : 0);
            }
            memset(entries, 0, left * sizeof *entries);
        }
    }
    return 1;
}

/* Positions count bits from `in`, which has 8 readable bytes before it. */
typedef struct { size_t position, start; u8 *out, *end; } Stream;

INLINE u64 bits_before(const u8 *in, size_t position) {
    return load64(in + (position + 7) / 8 - 8) << (0 - position) % 8;
}

/* Reads several streams side by side, since each lookup waits for the one before, until one nears its end. */
INLINE void read_quickly(const Table *table, const u8 *in, Stream *streams, const int count) {
    for (;;) {
        size_t rounds = SIZE_MAX;
        u8 *outs[4];
        for (int s = 0; s < count; s++) {
            outs[s] = streams[s].out;
            rounds = smaller(rounds, (streams[s].position - streams[s].start) / (LOOKUPS * LONGEST_CODE));
            rounds = smaller(rounds, (size_t)(streams[s].end - outs[s]) / (LOOKUPS * AT_ONCE));
        }
        if (!rounds) return;
        while (rounds--) {
            u64 bits[4];
            /* The lowest bit is never looked at. It marks how far the others have moved. */
            for (int s = 0; s < count; s++) bits[s] = bits_before(in, streams[s].position) | 1;
            UNROLLED for (int k = 0; k < LOOKUPS; k++)
                UNROLLED for (int s = 0; s < count; s++) {
                    const u64 entry = table->entries[bits[s] >> (64 - LONGEST_CODE)];
                    bits[s] <<= entry & 63;
                    store(outs[s], entry >> 32, AT_ONCE);
                    outs[s] += (u8)(entry >> 8);
                }
            for (int s = 0; s < count; s++) streams[s].position -= lowest_set_bit(bits[s]);
        }
        for (int s = 0; s < count; s++) streams[s].out = outs[s];
    }
}

/* Returns whether the bits were used up exactly. */
INLINE int read_rest(const Table *table, const u8 *in, Stream stream) {
    read_quickly(table, in, &stream, 1);
    for (; stream.out < stream.end; stream.out++) {
        *stream.out = (u8)(table->entries[bits_before(in, stream.position) >> (64 - LONGEST_CODE)] >> 32);
        if (stream.position - stream.start < table->lengths[*stream.out]) return 0;
        stream.position -= table->lengths[*stream.out];
    }
    return stream.position == stream.start;
}

KERNEL(read_streams, (const Table *table, const u8 *in, Stream *streams, int count), (table, in, streams, count)) {
    if (count == 4) read_quickly(table, in, streams, 4);
    for (int s = 0; s < count; s++) if (!read_rest(table, in, streams[s])) return 0;
    return 1;
}
