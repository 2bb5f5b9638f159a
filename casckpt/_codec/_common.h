/* Python's headers, and the integer types.
 *
 * The hot loops are compiled twice on x86-64, and the CPU picks. -DPORTABLE leaves out the AVX2 copy. */

#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "little-endian only: numpy does the work instead"
#endif

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static __forceinline
#endif
#if defined(__GNUC__) && defined(__x86_64__) && !defined(PORTABLE)
#define WITH_AVX2
#endif

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
