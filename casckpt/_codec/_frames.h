/* zstd frames (RFC 8878) without matches: their blocks are raw, one repeated byte, or Huffman-coded literals.
 *
 * Any zstd decodes them. They are written and read here because a search for matches finds none in noise, and because
 * the library needs the GIL between one frame and the next. Any other frame is left to the library. */

enum { LARGEST_BLOCK = 1 << 17, BLOCK_HEADER = 3, JUMP_TABLE = 6, SHORTEST_RUN = 32, ONE_SEGMENT = 0x20 };
enum { RAW_BLOCK, RUN_BLOCK, CODED_BLOCK };
enum { NEW_CODE = 2, SAME_CODE = 3 };
static const u32 FRAME_MAGIC = 0xFD2FB528u;

/* The literals' header has two bits of type, two of form, and two sizes. Form 0 has one stream, the rest four. */
INLINE int size_bits(int form) { return form ? 6 + 4 * form : 10; }
INLINE size_t literals_header(int form) { return (4 + 2 * size_bits(form)) / 8; }

typedef struct { u8 *at, *end, *last_block; Code code; } FrameWriter;

INLINE void start_block(FrameWriter *frame, int type, size_t size) {
    frame->last_block = frame->at;
    frame->at = store(frame->at, type << 1 | size << 3, BLOCK_HEADER);
}

INLINE void write_raw(FrameWriter *frame, const u8 *data, size_t n) {
    if (!n) return;
    start_block(frame, RAW_BLOCK, n);
    memcpy(frame->at, data, n);
    frame->at += n;
}

/* Writes runs, and the bytes between them, if that takes less than the bit a byte that a Huffman code needs. */
static int write_runs(FrameWriter *frame, const u8 *data, size_t n) {
    u8 *const start = frame->at;
    const size_t most = smaller(n / 8, (size_t)(frame->end - start));
    size_t written = 0;
    for (size_t at = 0, end; (size_t)(frame->at - start) + at - written + 3 * BLOCK_HEADER + 1 <= most; at = end) {
        if (at == n) return write_raw(frame, data + written, n - written), 1;
        for (end = at; end + 8 <= n && load64(data + end) == data[at] * ONES;) end += 8;
        while (end < n && data[end] == data[at]) end++;
        if (end - at < SHORTEST_RUN) {
            end = smaller(end + 8, n);
            continue;
        }
        write_raw(frame, data + written, at - written);
        start_block(frame, RUN_BLOCK, end - at);
        *frame->at++ = data[at];
        written = end;
    }
    frame->at = start;
    return 0;
}

INLINE size_t coded_size(const u32 counts[256], const u8 lengths[256]) {
    u32 bits = 0, lacking = 0;
    for (int s = 0; s < 256; s++) {
        bits += counts[s] * lengths[s];
        lacking |= lengths[s] ? 0 : counts[s];
    }
    return lacking ? 2 * LARGEST_BLOCK : bits / 8;
}

static int write_coded(FrameWriter *frame, const u8 *data, size_t n) {
    u32 counts[256];
    u8 lengths[256], read_back[256], description[2 * LONGEST_DESCRIPTION];
    count_symbols(data, n, counts);
    size_t described = choose_lengths(counts, lengths) ? describe_code(lengths, description) : 0;
    if (!described) return 0;
    /* The code of the block before spares the reader a table, which is worth a few bytes. */
    const size_t fresh = described + coded_size(counts, lengths), same = coded_size(counts, frame->code.lengths);
    const int is_same = same <= fresh + fresh / 1024;
    const int form = n < 1 << 10 ? 0 : n < 1 << 14 ? 2 : 3, streams = form ? 4 : 1;
    const size_t most = literals_header(form) + (form ? JUMP_TABLE : 0) + (is_same ? same : fresh) + streams + 1;
    if (most >= n || BLOCK_HEADER + most + SLACK > (size_t)(frame->end - frame->at)) return 0;
    /* Here are the writer's rare cases, and a standalone chunk is not decoded before it is committed. */
    if (read_code((Span){description, described}, read_back) != described || memcmp(read_back, lengths, 256)) return 0;
    if (is_same) described = 0;
    else memcpy(frame->code.lengths, lengths, 256), assign_bits(&frame->code);

    u8 *const block = frame->at + BLOCK_HEADER, *const literals = block + literals_header(form);
    u8 *const jumps = literals + described, *at = jumps + (form ? JUMP_TABLE : 0);
    memcpy(literals, description, described);
    for (size_t s = 0, share = (n + streams - 1) / streams; s < (size_t)streams; s++) {
        const size_t size = write_stream(&frame->code, data + s * share, smaller(share, n - s * share), at);
        if (s + 1 < (size_t)streams) store(jumps + 2 * s, size, 2);
        at += size;
    }
    const u64 sizes = n | (u64)(at - literals) << size_bits(form);
    store(block, (is_same ? SAME_CODE : NEW_CODE) | form << 2 | sizes << 4, literals_header(form));
    *at++ = 0; /* The number of matches. */
    start_block(frame, CODED_BLOCK, (size_t)(at - block));
    frame->at = at;
    return 1;
}

/* Writes the parts, which are not all empty, as one frame. No block spans two. Returns the size, or 0 if there is
 * no room, or if a part after the first `noisy` ones is not mostly runs. */
static size_t write_frame(const Span *parts, int count, int noisy, Span out) {
    FrameWriter frame = {out.at, out.at + out.size, NULL, {{0}, {0}}};
    size_t size = 0;
    for (int p = 0; p < count; p++) size += parts[p].size;
    if (out.size < 16) return 0;
    const int form = size < 256 ? 0 : size < 256 + (1 << 16) ? 1 : 2;
    frame.at = store(frame.at, FRAME_MAGIC | (u64)(ONE_SEGMENT | form << 6) << 32, 5);
    frame.at = store(frame.at, form == 1 ? size - 256 : size, (size_t)1 << form);
    for (int p = 0; p < count; p++)
        for (size_t done = 0; done < parts[p].size; done += LARGEST_BLOCK) {
            const u8 *const data = parts[p].at + done;
            const size_t n = smaller(LARGEST_BLOCK, parts[p].size - done);
            if (BLOCK_HEADER + 1 > frame.end - frame.at) return 0;
            if (!memcmp(data, data + 1, n - 1)) start_block(&frame, RUN_BLOCK, n), *frame.at++ = *data;
            else if (write_runs(&frame, data, n)) continue;
            else if (p >= noisy) return 0;
            else if (write_coded(&frame, data, n)) continue;
            else if (BLOCK_HEADER + n > (size_t)(frame.end - frame.at)) return 0;
            else write_raw(&frame, data, n);
        }
    *frame.last_block |= 1;
    return (size_t)(frame.at - out.at);
}

/* Returns the number of bytes that the block gave, or 0. `*has_table` tells whether an earlier block left one. */
static size_t read_coded(Span block, Table *table, int *has_table, Span out) {
    if (block.size < 6) return 0;
    const int type = block.at[0] & 3, form = block.at[0] >> 2 & 3, count = form ? 4 : 1;
    const u64 sizes = load(block.at, 5) >> 4, mask = ((u64)1 << size_bits(form)) - 1;
    const size_t n = sizes & mask, share = (n + count - 1) / count;
    Span in = {block.at + literals_header(form), sizes >> size_bits(form) & mask};
    if (literals_header(form) + in.size + 1 != block.size || in.at[in.size]) return 0;
    if (n < 6 || n > smaller(out.size, LARGEST_BLOCK)) return 0;
    if (type == NEW_CODE) {
        const size_t described = read_code(in, table->lengths);
        if (!described) return 0;
        in = (Span){in.at + described, in.size - described};
        build_table(table);
        *has_table = 1;
    } else if (type != SAME_CODE || !*has_table) return 0;

    Stream streams[4];
    size_t start = form ? JUMP_TABLE : 0;
    if (start > in.size) return 0;
    for (int s = 0; s < count; s++) {
        const size_t end = s + 1 < count ? start + load(in.at + 2 * s, 2) : in.size;
        if (end <= start || end > in.size || !in.at[end - 1]) return 0;
        const size_t position = 8 * (end - 1) + highest_set_bit(in.at[end - 1]);
        streams[s] = (Stream){position, 8 * start, out.at + s * share, out.at + smaller((s + 1) * share, n)};
        start = end;
    }
    return read_streams(table, in.at, streams, count) ? n : 0;
}

/* Returns the size of the content, or 0 if that does not fit, or if the frame is damaged or of another sort. */
static size_t read_frame(Span in, Span out) {
    Table table;
    if (in.size < 9 || load(in.at, 4) != FRAME_MAGIC || (in.at[4] & 63) != ONE_SEGMENT || in.at[4] >> 6 == 3) return 0;
    const int form = in.at[4] >> 6;
    const size_t size = load(in.at + 5, (size_t)1 << form) + (form == 1 ? 256 : 0);
    size_t used = 5 + ((size_t)1 << form), done = 0;
    if (size > out.size) return 0;
    for (int has_table = 0, is_last = 0; !is_last;) {
        if (used + BLOCK_HEADER > in.size) return 0;
        const u64 header = load(in.at + used, BLOCK_HEADER);
        const int type = header >> 1 & 3;
        size_t n = header >> 3;
        const Span block = {in.at + used + BLOCK_HEADER, type == RUN_BLOCK ? 1 : n};
        used += BLOCK_HEADER + block.size;
        if (used > in.size || n > smaller(size, LARGEST_BLOCK)) return 0;
        if (type == CODED_BLOCK) n = read_coded(block, &table, &has_table, (Span){out.at + done, size - done});
        if (!n || n > size - done || type > CODED_BLOCK) return 0;
        if (type == RAW_BLOCK) memcpy(out.at + done, block.at, n);
        if (type == RUN_BLOCK) memset(out.at + done, *block.at, n);
        done += n;
        is_last = header & 1;
    }
    return used == in.size && done == size ? size : 0;
}
