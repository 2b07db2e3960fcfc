/* Vectors of LANES floats, in the extension syntax that gcc and clang share on every target. */
#define APART static __attribute__((noinline))
#ifdef BUILD_QUICKLY /* with the sanitizers, all shapes unrolled take minutes to compile */
#define INLINE static inline
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 36")
#endif
/* Keeps the compiler from computing with it ahead of time, and spilling registers for that. */
#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer))

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES))); /* also what comparisons give */
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef Vector Unaligned __attribute__((aligned(4), may_alias));

#define AT(pointer) (*(Unaligned *)(pointer))
#define SPLAT(value) ((float)(value) - (Vector){0})
#define WHERE(mask, x) ((Vector)((mask) & (Integers)(x)))
#define PICK(mask, yes, no) ((Vector)(((mask) & (Integers)(yes)) | (~(mask) & (Integers)(no))))
#define ABS(x) WHERE(INT32_MAX, x)

enum { LINE = 16 }; /* floats in a cache line */

/* As on x86, these give the second where either is NaN. */
#ifndef MAX
#define MAX(a, b) PICK((a) > (b), a, b)
#define MIN(a, b) PICK((a) < (b), a, b)
#endif

/* Left to itself, a compiler may fuse it in some shapes of a tile and not in others. */
#ifndef MULTIPLY_ADD
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif

#ifndef ROUND
#define ROUND round_lanes
INLINE Vector round_lanes(Vector x) {
    const Vector magic = (Vector)((Integers)SPLAT(0x1p23f) | ((Integers)x & INT32_MIN));
    return PICK(ABS(x) < 0x1p23f, x + magic - magic, x);
}
#endif

/* Each lane holds two 16-bit numbers, and gets the sum of their products. */
#ifdef PAIR_PRODUCTS
#define HAS_INTEGER_TILE 1
#else
#define HAS_INTEGER_TILE 0
#define LOW_HALF(x) ((Integers)((Bits)(x) << 16) >> 16)
#define PAIR_PRODUCTS(a, b) (LOW_HALF(a) * LOW_HALF(b) + ((Integers)(a) >> 16) * ((Integers)(b) >> 16))
#endif

INLINE Vector multiply_add(Vector a, Vector b, Vector sum) { return MULTIPLY_ADD(a, b, sum); }

/* FUSED_PAIRS is only for processors that have VNNI. */
enum { FLOATS, PAIRS, FUSED_PAIRS };
#ifdef ADD_PAIR_PRODUCTS
enum { LAST_KIND = FUSED_PAIRS };
#else
enum { LAST_KIND = PAIRS };
#endif

INLINE Integers add_pair_products(const int kind, Vector a, Vector b, Integers sum) {
#ifdef ADD_PAIR_PRODUCTS
    if (kind == FUSED_PAIRS) {
        ADD_PAIR_PRODUCTS(sum, a, b);
        return sum;
    }
#endif
    const Integers products = (Integers)PAIR_PRODUCTS(a, b);
#ifdef ADD_AT_ONCE /* Given the choice, compilers make all products first, and run out of registers. */
    ADD_AT_ONCE(sum, products);
    return sum;
#else
    return sum + products;
#endif
}

/* Of a row with `count` floats left. Lanes beyond its end read as zeros, and are not written. */
#ifdef MASK_OF
enum { HAS_MASKS = 1 };
INLINE Vector load(const float *from, Index count) { return LOAD_MASKED(from, MASK_OF(count)); }
INLINE void store(float *to, Vector x, Index count) { STORE_MASKED(to, x, MASK_OF(count)); }
#else
enum { HAS_MASKS = 0 };
INLINE Vector load(const float *from, Index count) {
    if (__builtin_expect(count >= LANES, 1)) return AT(from);
#ifdef LOAD_FIRST
    return LOAD_FIRST(from, count);
#else
    Vector x = {0};
    for (int lane = 0; lane < count; lane++) x[lane] = from[lane];
    return x;
#endif
}

INLINE void store(float *to, Vector x, Index count) {
    if (__builtin_expect(count >= LANES, 1)) AT(to) = x;
#ifdef STORE_FIRST
    else STORE_FIRST(to, x, count);
#else
    else for (int lane = 0; lane < count; lane++) { OPAQUE(to); to[lane] = x[lane]; }
#endif
}
#endif

/* Visits a row by vectors. `left` is what `load` and `store` need. */
#define ALONG(i, count) for (Index i = 0, left = (count); left > 0; i += LANES, left -= LANES)

INLINE Integers lanes_below(Index count) {
    Integers lanes;
    UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    return lanes < (int32_t)smaller(count, LANES);
}

typedef float Four __attribute__((vector_size(16)));
typedef union {
    Vector whole;
    Four fours[LANES / 4];
} Quarters;

INLINE float sum_lanes(Vector x) {
    Quarters q = {x};
    Four sum = q.fours[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += q.fours[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float max_lane(Vector x) {
    UNROLL for (int half = LANES / 2; half > 0; half /= 2) {
        Vector other;
        UNROLL for (int lane = 0; lane < LANES; lane++) other[lane] = x[lane ^ half];
        x = MAX(x, other);
    }
    return x[0];
}

/* Runs are short, so calls to memcpy and memset would cost more than the work. */
INLINE void copy_run(float *to, const float *from, Index count) {
    if (count < LANES) return store(to, load(from, count), count);
    AT(to) = AT(from);
    for (Index i = LANES; i + LANES < count; i += LANES) {
        OPAQUE(to); /* or the compiler makes that call after all */
        AT(to + i) = AT(from + i);
    }
    AT(to + count - LANES) = AT(from + count - LANES);
}

INLINE void clear_run(float *to, Index count) { ALONG(i, count) store(to + i, SPLAT(0), left); }

typedef struct {
    Index start, stop;
} Range;

INLINE Index length(Range range) { return range.stop - range.start; }

/* This thread's part of `count` items, cut at multiples of `unit`. */
INLINE Range my_range(Share share, Index count, Index unit) {
    Index units = divide_up(count, unit);
    return (Range){smaller(count, (units * share.start + WHOLE / 2) / WHOLE * unit),
                   smaller(count, (units * share.stop + WHOLE / 2) / WHOLE * unit)};
}

/* The size of equal pieces of `total` that are multiples of `unit` and at most `most`. */
INLINE Index piece(Index total, Index most, Index unit) {
    most = quotient(most, unit) * unit;
    return round_up(total <= most ? larger(total, 1) : divide_up(total, divide_up(total, most)), unit);
}

/* Visits `whole` in pieces of `size`. */
#define IN_PIECES(range, whole, size) \
    for (Range range = {(whole).start, smaller((whole).start + (size), (whole).stop)}; length(range) > 0; \
         range = (Range){range.stop, smaller(range.stop + (size), (whole).stop)})

INLINE float *item(const Axes *axes, const Strided *array, Index index) {
    float *data = array->data;
    for (int axis = axes->rank - 1; index; index = quotient(index, axes->shape[axis--]))
        data += rest_of(index, axes->shape[axis]) * array->strides[axis];
    return data;
}

/* Takes `count` floats from the front of the scratch. */
INLINE float *take(Share *share, Index count) {
    share->scratch += round_up(count, LINE);
    return share->scratch - round_up(count, LINE);
}

/* Promises that the next loop's arrays do not overlap, where there are too many to test for it. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
