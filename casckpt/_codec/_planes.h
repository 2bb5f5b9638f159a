/* Floats to planes and back: `split` and `join` of transforms.py. */

INLINE int rotation(const Job *job) {
    int exponent_bits = 8 * job->width - 1 - job->mantissa;
    return exponent_bits > 6 ? exponent_bits - 5 : 1;
}

INLINE u64 transpose_bits(u64 x) {
    u64 t = (x ^ x >> 7) & 0x00AA00AA00AA00AAu;
    x ^= t ^ t << 7;
    t = (x ^ x >> 14) & 0x0000CCCC0000CCCCu;
    x ^= t ^ t << 14;
    t = (x ^ x >> 28) & 0x00000000F0F0F0F0u;
    return x ^ t ^ t << 28;
}

/* Planes 0 to 7 are the bits of the low byte, and the middle bytes follow. */
INLINE void locate_planes(Job *job, u8 *planes[14], int splitting) {
    size_t coded = job->count, raw = 0;
    for (int p = 0; p < job->width + 6; p++) {
        int is_coded = job->coded_planes >> p & 1;
        planes[p] = is_coded ? job->coded.at + coded : job->raw.at + raw;
        *(is_coded ? &coded : &raw) += p < 8 ? bitmap_size(job->count) : job->count;
    }
    job->damaged = !splitting && (coded != job->coded.size || raw != job->raw.size);
    job->coded.size = coded;
    job->raw.size = raw;
}

INLINE void choose_planes(Job *job, const int width) {
    const u64 all = ~(u64)0 >> (64 - 8 * width);
    const int turn = rotation(job);
    size_t samples = sample_count(job->count), same[14] = {0}, repeats = 0;
    u64 pairs[SAMPLES][2], largest = 0;
    for (size_t k = 0; k < samples; k++) {
        const u8 *at = job->plain.at + sample_at(k, job->count) * width;
        pairs[k][0] = pairs[k][1] = 0;
        memcpy(&pairs[k][0], at, width);
        memcpy(&pairs[k][1], at + width, width);
        if ((pairs[k][0] & all >> 1) > largest) largest = pairs[k][0] & all >> 1;
    }
    job->floor = largest >> job->mantissa > 55 ? (int)(largest >> job->mantissa) - 55 : 0;
    for (size_t k = 0; k < samples; k++) {
        u64 bias = (u64)job->floor << job->mantissa;
        u64 change = ((pairs[k][0] - bias) ^ (pairs[k][1] - bias)) & all;
        change = change << turn | change >> (8 * width - turn);
        repeats += !change;
        for (int p = 0; p < 8; p++) same[p] += !(change >> p & 1);
        for (int b = 1; b < width - 1; b++) same[7 + b] += !(u8)(change >> 8 * b);
    }
    job->repeats = repeats;
    for (int p = 0; p < width + 6; p++) {
        int shrinks = p < 8 ? 4 * same[p] >= 3 * samples : same[p] > samples / 64 + 1;
        job->coded_planes |= (shrinks || repeats > samples / 32) << p;
    }
}

#define DEFINE_PLANES(WORD)                                                                       \
    INLINE void planes_##WORD(Job *job, const int splitting) {                                    \
        enum { WIDTH = sizeof(WORD), BITS = 8 * WIDTH };                                          \
        const int turn = rotation(job) & 7;                                                       \
        u8 *planes[14], *bytes[WIDTH], *bits[8], low[TILE] = {0};                                 \
        if (splitting) choose_planes(job, WIDTH);                                                 \
        locate_planes(job, planes, splitting);                                                    \
        const WORD bias = (WORD)((u64)job->floor << job->mantissa);                               \
        for (size_t done = 0; done < job->count && !job->damaged; done += TILE) {                 \
            const size_t n = smaller(TILE, job->count - done), octets = bitmap_size(n);           \
            u8 *plain = job->plain.at + done * WIDTH;                                             \
            for (int p = 0; p < 8; p++) bits[p] = planes[p] + done / 8;                           \
            for (int b = 1; b < WIDTH - 1; b++) bytes[b] = planes[7 + b] + done;                  \
            bytes[0] = low;                                                                       \
            bytes[WIDTH - 1] = job->coded.at + done;                                              \
            if (splitting) {                                                                      \
                NO_OVERLAP for (size_t i = 0; i < n; i++) {                                       \
                    WORD word;                                                                    \
                    memcpy(&word, plain + i * WIDTH, WIDTH);                                      \
                    word -= bias;                                                                 \
                    word = (WORD)(word << turn | word >> (BITS - turn));                          \
                    for (int b = 0; b < WIDTH; b++) bytes[b][i] = (u8)(word >> 8 * b);            \
                }                                                                                 \
                memset(low + n, 0, 8 * octets - n);                                               \
                NO_OVERLAP for (size_t i = 0; i < octets; i++) {                                  \
                    u64 square = transpose_bits(load64(low + 8 * i));                             \
                    memcpy(low + 8 * i, &square, 8);                                              \
                }                                                                                 \
                NO_OVERLAP for (size_t i = 0; i < octets; i++)                                    \
                    for (int p = 0; p < 8; p++) bits[p][i] = low[8 * i + p];                      \
            } else {                                                                              \
                NO_OVERLAP for (size_t i = 0; i < octets; i++)                                    \
                    for (int p = 0; p < 8; p++) low[8 * i + p] = bits[p][i];                      \
                NO_OVERLAP for (size_t i = 0; i < octets; i++) {                                  \
                    u64 square = transpose_bits(load64(low + 8 * i));                             \
                    memcpy(low + 8 * i, &square, 8);                                              \
                }                                                                                 \
                NO_OVERLAP for (size_t i = 0; i < n; i++) {                                       \
                    WORD word = 0;                                                                \
                    for (int b = 0; b < WIDTH; b++) word |= (WORD)((WORD)bytes[b][i] << 8 * b);   \
                    word = (WORD)((WORD)(word >> turn | word << (BITS - turn)) + bias);           \
                    memcpy(plain + i * WIDTH, &word, WIDTH);                                      \
                }                                                                                 \
            }                                                                                     \
        }                                                                                         \
    }

DEFINE_PLANES(u16)
DEFINE_PLANES(u32)
DEFINE_PLANES(u64)

/* These two return whether the parts had the right sizes. */
KERNEL(split_planes, (Job *job), (job)) {
    if (job->width == 2) planes_u16(job, 1);
    else if (job->width == 4) planes_u32(job, 1);
    else planes_u64(job, 1);
    return !job->damaged;
}

KERNEL(join_planes, (Job *job), (job)) {
    if (job->width == 2) planes_u16(job, 0);
    else if (job->width == 4) planes_u32(job, 0);
    else planes_u64(job, 0);
    return !job->damaged;
}
