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

/* Both keep NaN, so that a diverged run is noticed. */
INLINE float clamp_one(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

INLINE void store_clamped(float *out, const Vector *x, float low, float high) {
    Vector raised = PICK(*x < low, SPLAT(low), *x);
    AT(out) = PICK(raised > high, SPLAT(high), raised);
}

typedef struct {
    Index start, stop;
} Range;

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
