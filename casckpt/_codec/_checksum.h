/* XXH3-64 with seed 0, for inputs of over 240 bytes. The library would hand the GIL back after every chunk. */

enum { STRIPE = 64, STRIPES = 16, SHORTEST_SUMMED = 241 };

static const u64 SECRET[24] = {
    0xBE4BA423396CFEB8u, 0x1CAD21F72C81017Cu, 0xDB979083E96DD4DEu, 0x1F67B3B7A4A44072u,
    0x78E5C0CC4EE679CBu, 0x2172FFCC7DD05A82u, 0x8E2443F7744608B8u, 0x4C263A81E69035E0u,
    0xCB00C391BB52283Cu, 0xA32E531B8B65D088u, 0x4EF90DA297486471u, 0xD8ACDEA946EF1938u,
    0x3F349CE33F76FAA8u, 0x1D4F0BC7C7BBDCF9u, 0x3159B4CD4BE0518Au, 0x647378D9C97E9FC8u,
    0xC3EBD33483ACC5EAu, 0xEB6313FAFFA081C5u, 0x49DAF0B751DD0D17u, 0x9E68D429265516D3u,
    0xFCA1477D58BE162Bu, 0xCE31D07AD1B8F88Fu, 0x280416958F3ACB45u, 0x7E404BBBCAFBD7AFu,
};
static const u64 PRIME32 = 0x9E3779B1u, PRIME64 = 0x9E3779B185EBCA87u;

/* Each stripe takes its key 8 bytes further on. */
static void add_stripes(u64 sums[8], const u8 *at, const u8 *key, size_t stripes) {
    u64 products[8] = {0}, words[8] = {0};
    for (; stripes--; at += STRIPE, key += 8)
        for (int i = 0; i < 8; i++) {
            const u64 word = load64(at + 8 * i), keyed = word ^ load64(key + 8 * i);
            words[i] += word;
            products[i] += (u64)(u32)keyed * (u32)(keyed >> 32);
        }
    for (int i = 0; i < 8; i++) sums[i] += products[i] + words[i ^ 1];
}

#ifdef WITH_AVX2
__attribute__((target("avx2"))) static void add_stripes_avx2(u64 sums[8], const u8 *at, const u8 *key, size_t stripes) {
    __m256i products[2] = {{0}}, words[2] = {{0}}, *const halves = (__m256i *)sums;
    for (; stripes--; at += STRIPE, key += 8)
        for (int i = 0; i < 2; i++) {
            const __m256i word = _mm256_loadu_si256((const __m256i *)at + i);
            const __m256i keyed = word ^ _mm256_loadu_si256((const __m256i *)key + i);
            words[i] = _mm256_add_epi64(words[i], word);
            products[i] = _mm256_add_epi64(products[i], _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32)));
        }
    for (int i = 0; i < 2; i++) {
        const __m256i added = _mm256_add_epi64(products[i], _mm256_shuffle_epi32(words[i], 0x4E));
        _mm256_storeu_si256(halves + i, _mm256_add_epi64(_mm256_loadu_si256(halves + i), added));
    }
}
#endif

/* The two halves of the 128-bit product, XORed. */
INLINE u64 folded_product(u64 a, u64 b) {
    const u64 low = (u64)(u32)a * (u32)b, middle = (a >> 32) * (u32)b + (low >> 32);
    const u64 other = (u32)a * (b >> 32) + (u32)middle;
    return a * b ^ ((a >> 32) * (b >> 32) + (middle >> 32) + (other >> 32));
}

INLINE u64 checksum(Span data) {
    void (*add)(u64 *, const u8 *, const u8 *, size_t) = add_stripes;
#ifdef WITH_AVX2
    if (has_avx2()) add = add_stripes_avx2;
#endif
    const u8 *const secret = (const u8 *)SECRET, *at = data.at;
    u64 sums[8] = {0xC2B2AE3Du, PRIME64, 0xC2B2AE3D27D4EB4Fu, 0x165667B19E3779F9u,
                   0x85EBCA77C2B2AE63u, 0x85EBCA77u, 0x27D4EB2F165667C5u, PRIME32};
    size_t stripes = (data.size - 1) / STRIPE;
    for (; stripes >= STRIPES; stripes -= STRIPES, at += STRIPES * STRIPE) {
        add(sums, at, secret, STRIPES);
        for (int i = 0; i < 8; i++) sums[i] = (sums[i] ^ sums[i] >> 47 ^ SECRET[16 + i]) * PRIME32;
    }
    add(sums, at, secret, stripes);
    add(sums, data.at + data.size - STRIPE, secret + sizeof SECRET - STRIPE - 7, 1);
    u64 sum = data.size * PRIME64;
    for (int i = 0; i < 8; i += 2)
        sum += folded_product(sums[i] ^ load64(secret + 11 + 8 * i), sums[i + 1] ^ load64(secret + 19 + 8 * i));
    sum = (sum ^ sum >> 37) * 0x165667919E3779F9u;
    return sum ^ sum >> 32;
}
