/* Vectors of LANES floats, in the extension syntax that gcc and clang share on every target. */
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int Mask __attribute__((vector_size(4 * LANES)));
typedef Vector Unaligned __attribute__((aligned(4)));

#define AT(pointer) (*(Unaligned *)(pointer))
#define SPLAT(value) ((float)(value) - (Vector){0})
#define PICK(mask, yes, no) ((Vector)(((mask) & (Mask)(yes)) | (~(mask) & (Mask)(no))))

INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }
INLINE Index larger(Index a, Index b) { return a > b ? a : b; }
INLINE Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

enum { LINE = 16 }; /* floats in a cache line */

/* Clamps keep NaN, so that a diverged run is noticed. Compilers do not find x86's instructions. */
INLINE float clamp_one(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

#ifndef CLAMP
#define CLAMP(x, low, high) PICK((x) < (low), low, PICK((x) > (high), high, x))
#endif

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

/* Copies or adds. Runs are short, so a call to memcpy would cost more than the copy. */
INLINE void move_run(const int adds, float *to, const float *from, Index count) {
    Index c = 0;
    for (; c + LANES <= count; c += LANES)
        if (adds) AT(to + c) += AT(from + c);
        else AT(to + c) = AT(from + c);
    if (!adds && c && c < count) AT(to + count - LANES) = AT(from + count - LANES);
    else UNROLL for (int rest = 0; rest < LANES - 1; rest++, c++) {
        if (c >= count) return;
        to[c] = adds ? to[c] + from[c] : from[c];
    }
}

typedef struct {
    Index start, stop;
} Range;

INLINE Index length(Range range) { return range.stop - range.start; }

/* This thread's part of `count` items, cut at multiples of `unit`. */
INLINE Range my_range(Share share, Index count, Index unit) {
    Index units = divide_up(count, unit);
    return (Range){smaller(count, units * share.part / share.parts * unit),
                   smaller(count, units * (share.part + 1) / share.parts * unit)};
}

/* Promises that the next loop's arrays do not overlap, where there are too many to test for it. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
