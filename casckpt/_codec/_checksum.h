/* XXH3-64 with seed 0, for inputs of over 240 bytes. The library would hand the GIL back after every chunk. */

enum { STRIPE = 64, STRIPES = 16, BLOCK = STRIPES * STRIPE, SHORTEST_SUMMED = 241 };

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

static void add_blocks(u64 sums[8], const u8 *at, size_t blocks) {
    for (; blocks--; at += BLOCK) {
        add_stripes(sums, at, (const u8 *)SECRET, STRIPES);
        for (int i = 0; i < 8; i++) sums[i] = (sums[i] ^ sums[i] >> 47 ^ SECRET[16 + i]) * PRIME32;
    }
}

#ifdef WITH_AVX2
/* The same, with the sums in registers throughout. */
__attribute__((target("avx2"))) static void add_blocks_avx2(u64 sums[8], const u8 *at, size_t blocks) {
    typedef u64 Four __attribute__((vector_size(32), aligned(1), may_alias));
    Four halves[2] = {*(Four *)sums, *(Four *)(sums + 4)};
    while (blocks--) {
        Four words[2] = {{0}, {0}};
        for (int stripe = 0; stripe < STRIPES; stripe++, at += STRIPE) {
            PREFETCH(at, 2 * BLOCK);
            for (int i = 0; i < 2; i++) {
                const Four word = *(const Four *)(at + 32 * i), keyed = word ^ *(const Four *)(SECRET + stripe + 4 * i);
                words[i] += word;
                halves[i] += (Four)_mm256_mul_epu32((__m256i)keyed, (__m256i)(keyed >> 32));
            }
        }
        for (int i = 0; i < 2; i++) {
            const Four sum = halves[i] + (Four)_mm256_shuffle_epi32((__m256i)words[i], 0x4E);
            halves[i] = (sum ^ sum >> 47 ^ *(const Four *)(SECRET + 16 + 4 * i)) * PRIME32;
        }
    }
    *(Four *)sums = halves[0], *(Four *)(sums + 4) = halves[1];
}
#endif

/* The two halves of the 128-bit product, XORed. */
INLINE u64 folded_product(u64 a, u64 b) {
    const u64 low = (u64)(u32)a * (u32)b, middle = (a >> 32) * (u32)b + (low >> 32);
    const u64 other = (u32)a * (b >> 32) + (u32)middle;
    return a * b ^ ((a >> 32) * (b >> 32) + (middle >> 32) + (other >> 32));
}

INLINE u64 checksum(Span data) {
    const u8 *const secret = (const u8 *)SECRET;
    u64 sums[8] = {0xC2B2AE3Du, PRIME64, 0xC2B2AE3D27D4EB4Fu, 0x165667B19E3779F9u,
                   0x85EBCA77C2B2AE63u, 0x85EBCA77u, 0x27D4EB2F165667C5u, PRIME32};
    const size_t stripes = (data.size - 1) / STRIPE, blocks = stripes / STRIPES;
#ifdef WITH_AVX2
    if (has_avx2()) add_blocks_avx2(sums, data.at, blocks);
    else
#endif
        add_blocks(sums, data.at, blocks);
    add_stripes(sums, data.at + blocks * BLOCK, secret, stripes % STRIPES);
    add_stripes(sums, data.at + data.size - STRIPE, secret + sizeof SECRET - STRIPE - 7, 1);
    u64 sum = data.size * PRIME64;
    for (int i = 0; i < 8; i += 2)
        sum += folded_product(sums[i] ^ load64(secret + 11 + 8 * i), sums[i + 1] ^ load64(secret + 19 + 8 * i));
    sum = (sum ^ sum >> 37) * 0x165667919E3779F9u;
    return sum ^ sum >> 32;
}
