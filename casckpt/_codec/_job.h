/* What the kernels share: the description of one call, and a few small helpers. */

#ifdef _MSC_VER
#include <intrin.h>
#endif
#ifdef WITH_AVX2
#include <immintrin.h>
INLINE int has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"); }
#elif defined(__aarch64__) && !defined(PORTABLE)
#define WITH_NEON
#include <arm_neon.h>
#endif
#ifdef __clang__
#define NO_OVERLAP _Pragma("clang loop vectorize(assume_safety)")
#define UNROLLED _Pragma("clang loop unroll(full)") /* Given a number, it would unroll before it knew the length. */
#elif defined(__GNUC__)
#define NO_OVERLAP _Pragma("GCC ivdep")
#define UNROLLED _Pragma("GCC unroll 32")
#else
#define NO_OVERLAP
#define UNROLLED
#endif

/* Where a store's address comes from a load, the CPU may hold back every later load until it is known, as it does in
 * many virtual machines. So hot loops load for several elements, and only then store. This keeps that order. */
#ifdef __GNUC__
#define LOADS_FIRST __asm__ volatile("" ::: "memory")
#define PREFETCH(at, ahead) __builtin_prefetch((const void *)((uintptr_t)(at) + (ahead)))
#define RARELY(condition) __builtin_expect(condition, 0)
#else
#define LOADS_FIRST (void)0
#define PREFETCH(at, ahead) (void)0
#define RARELY(condition) (condition)
#endif

/* Defines a function whose body follows, and is compiled with and without AVX2. Each hot loop has one of its own: in
 * one large function, the compiler takes some for cold, and runs out of registers. */
#ifdef WITH_AVX2
#define KERNEL(name, parameters, arguments)                                              \
    INLINE size_t name##_body parameters;                                                \
    __attribute__((target("avx2,bmi,bmi2,popcnt"))) static size_t name##_avx2 parameters \
        { return name##_body arguments; }                                                \
    __attribute__((noinline)) static size_t name parameters                              \
        { return has_avx2() ? name##_avx2 arguments : name##_body arguments; }           \
    INLINE size_t name##_body parameters
#elif defined(__GNUC__)
#define KERNEL(name, parameters, arguments) __attribute__((noinline)) static size_t name parameters
#else
#define KERNEL(name, parameters, arguments) static size_t name parameters
#endif

enum { TILE = 1024, SAMPLES = 512, SLACK = 8, LONGEST_GAP = 255, LONGEST_CHAIN = 33 };
enum { SPLIT, JOIN, SUBTRACT, ADD, FIND_CHANGES, GATHER, SCATTER, /* One transform. */
       ENCODE_PLANES, ENCODE_STEPS, ADVANCE, DECODE, CHECKSUM };
static const u64 ONES = 0x0101010101010101u;

typedef struct { u8 *at; size_t size; } Span;

typedef struct {
    int task, width, mantissa, floor, coded_planes, context, damaged;
    size_t count, repeats;
    Span plain, base, coded, raw, work, gaps, picked, stored;
    const Span *chain;
    size_t chain_length;
    unsigned long long result, checksum;
} Job;

INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t bitmap_size(size_t bits) { return (bits + 7) / 8; }
INLINE size_t sample_count(size_t count) { return smaller(count / 4, SAMPLES); }
/* Samples are scattered, because a fixed stride could keep to one column of a matrix. */
INLINE size_t sample_at(size_t k, size_t count) { return (size_t)(k * (u64)2654435761u % (count - 1)); }
INLINE u64 load64(const u8 *at) { u64 value; memcpy(&value, at, 8); return value; }
INLINE u64 load(const u8 *at, size_t size) { u64 value = 0; memcpy(&value, at, size); return value; }
INLINE u8 *store(u8 *at, u64 value, size_t size) { memcpy(at, &value, size); return at + size; }

INLINE int lowest_set_bit(u64 bits) {
#ifdef __GNUC__
    return __builtin_ctzll(bits);
#else
    unsigned long index;
    _BitScanForward64(&index, bits);
    return (int)index;
#endif
}

INLINE int highest_set_bit(u32 bits) {
#ifdef __GNUC__
    return 31 - __builtin_clz(bits);
#else
    unsigned long index;
    _BitScanReverse(&index, bits);
    return (int)index;
#endif
}

INLINE int set_bits(u64 bits) {
#ifdef __GNUC__
    return __builtin_popcountll(bits);
#else
    int count = 0;
    for (; bits; bits &= bits - 1) count++;
    return count;
#endif
}

/* Writes 8 bytes at a time, so it needs SLACK after its last bit. */
typedef struct { u8 *at; u64 pending, filled; } BitWriter;

INLINE void put_bits(BitWriter *writer, u64 value, u64 length) {
    writer->pending |= value << writer->filled;
    writer->filled += length;
    memcpy(writer->at, &writer->pending, 8);
    writer->at += writer->filled / 8;
    writer->pending >>= writer->filled & 56;
    writer->filled %= 8;
}
